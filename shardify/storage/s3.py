"""An S3 prefix. boto3 finds the credentials, lists, writes and signs; reads use the signed URLs."""

import os
import re
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, BinaryIO, TypeVar

import boto3
import botocore
import botocore.session
from boto3.s3.transfer import TransferConfig
from botocore import exceptions
from botocore.config import Config
from urllib3 import BaseHTTPResponse

from shardify.common.errors import BusyError, MissingFileError, SettingError, StorageError, staging
from shardify.storage.base import FileInfo
from shardify.storage.http import HttpStore, Target, raise_if_transient, silence_debug_logs
from shardify.storage.lease import lease
from shardify.storage.process import PerProcess
from shardify.storage.retry import TransientError, retrying, timeout_seconds

T = TypeVar("T")

URL_SECONDS = 3600
LEASE_SECONDS = 60
PART_BYTES = 2**24


class _Connection:
    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.client: Any = None
        self.anonymous = False
        self.ca_bundle: str | None = None


class S3Store(HttpStore):
    def __init__(self, url: str, scratch: str | None = None) -> None:
        super().__init__()
        self.url = url.rstrip("/")
        self._bucket, _, prefix = self.url.removeprefix("s3://").partition("/")
        if not re.fullmatch(r"[\w.-]+", self._bucket):
            raise SettingError("An S3 address is s3://bucket/prefix, with no keys in it.")
        self._prefix = f"{prefix}/" if prefix else ""
        self._scratch = scratch
        self._region: str | None = None
        self._connection = PerProcess(_Connection)

    def list_files(self, folder: str = "") -> list[FileInfo]:
        def objects(client: Any) -> list[Any]:
            prefix = self._prefix + (f"{folder}/" if folder else "")
            pages = client.get_paginator("list_objects_v2").paginate(
                Bucket=self._bucket, Prefix=prefix
            )
            return [item for page in pages for item in page.get("Contents", ())]

        return sorted(
            FileInfo(
                item["Key"][len(self._prefix) :],
                item["Size"],
                item["LastModified"].timestamp(),
                item.get("ETag", "").strip('"') or None,
            )
            for item in self._call(folder, objects)
            if not item["Key"].endswith("/")
        )

    @contextmanager
    def create(self, path: str) -> Iterator[BinaryIO]:
        def upload(client: Any) -> None:
            # A handle of its own for each attempt, since boto3 closes what it is given.
            with open(file.fileno(), "rb", closefd=False) as staged:
                staged.seek(0)
                config = TransferConfig(PART_BYTES, 4, PART_BYTES)
                client.upload_fileobj(staged, self._bucket, self._prefix + path, Config=config)

        with staging(self.locate(path)), tempfile.TemporaryFile(dir=self._scratch) as file:
            yield file
            file.flush()
            self._call(path, upload)

    def delete(self, path: str) -> None:
        self._call(path, lambda client: client.delete_object(**self._key(path)))

    def lock(self, path: str) -> AbstractContextManager[None]:
        def swap(client: Any, change: Callable[[bytes | None], bytes]) -> None:
            try:
                found = client.get_object(**self._key(path))
                current, condition = found["Body"].read(), {"IfMatch": found["ETag"]}
            except client.exceptions.NoSuchKey:
                current, condition = None, {"IfNoneMatch": "*"}
            client.put_object(**self._key(path), Body=change(current), **condition)

        return lease(
            self, path, lambda change: self._call(path, lambda c: swap(c, change)), LEASE_SECONDS
        )

    def _key(self, path: str) -> dict[str, str]:
        return {"Bucket": self._bucket, "Key": self._prefix + path}

    def _sign(self, path: str) -> Target:
        def sign(client: Any) -> Target:
            url = client.generate_presigned_url("get_object", self._key(path), URL_SECONDS)
            return Target(url, time.time() + URL_SECONDS / 2, region=client.meta.region_name)

        return self._call(path, sign)

    def _refusal(
        self, path: str, target: Target, response: BaseHTTPResponse, *, fresh: bool
    ) -> Exception:
        # Only these two: the rest of the body may echo keys and signatures.
        said = dict(
            re.findall(r"<(Code|Region)>([\w-]+)</", response.read().decode(errors="replace"))
        )
        region = response.headers.get("x-amz-bucket-region") or said.get("Region")
        if region and region != target.region:
            self._region = region
            self._session.get().targets.clear()
            return TransientError(f"the bucket is in {region}")
        if response.status != 404 and (not fresh or said.get("Code") == "RequestTimeout"):
            return TransientError("the signature has expired")
        return self._explain(path, response.status, said.get("Code", ""))

    def _explain(self, path: str, status: int, code: str) -> StorageError:
        place = self.locate(path)
        if code == "NoSuchBucket":
            return StorageError(
                f"{place}: there is no bucket {self._bucket}. Check its name, or make it."
            )
        if status == 404:
            return MissingFileError(f"{place} does not exist.")
        if status in (409, 412):
            return BusyError(f"Another job has just taken {place}.")
        if self._connection.get().anonymous:
            return StorageError(
                f"{place} is not public, and no AWS credentials were found. Run `aws configure`, "
                "or set AWS_PROFILE, or AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY."
            )
        return StorageError(
            f"S3 refuses {place} ({status} {code}). Check that your AWS credentials are current, "
            "that they may list, read and, for a destination, write there, and that it exists."
        )

    def _call(self, path: str, call: Callable[[Any], T]) -> T:
        def attempt() -> T:
            try:
                return call(self._client())
            except exceptions.ClientError as error:
                answer = error.response["ResponseMetadata"]
                raise_if_transient(answer["HTTPStatusCode"], {})
                code = error.response["Error"].get("Code", "")
                if code in ("RequestTimeout", "BadDigest"):
                    raise TransientError(code) from None
                raise self._explain(path, answer["HTTPStatusCode"], code) from None
            except (
                exceptions.ConnectionError,
                exceptions.HTTPClientError,
                exceptions.IncompleteReadError,
            ) as error:
                raise TransientError(f"the connection failed ({type(error).__name__})") from None
            except (exceptions.BotoCoreError, ValueError) as error:
                raise StorageError(
                    f"{self.locate(path)}: {error}. Check your AWS settings."
                ) from None

        return retrying(self.locate(path), attempt)

    def _client(self) -> Any:
        connection = self._connection.get()
        with connection.lock:
            if not connection.client or self._region not in (
                None,
                connection.client.meta.region_name,
            ):
                silence_debug_logs("botocore", "boto3", "s3transfer", "urllib3")
                core = botocore.session.Session()
                session = boto3.Session(botocore_session=core)
                connection.anonymous = session.get_credentials() is None
                connection.ca_bundle = core.get_config_variable("ca_bundle")
                config = Config(
                    signature_version=botocore.UNSIGNED if connection.anonymous else "s3v4",
                    connect_timeout=timeout_seconds(),
                    read_timeout=timeout_seconds(),
                    retries={"mode": "standard", "total_max_attempts": 2},
                    max_pool_connections=64,
                )
                region = self._region or os.environ.get("AWS_REGION")
                connection.client = session.client("s3", region_name=region, config=config)
            return connection.client

    def _ca_bundle(self) -> str | None:
        return self._connection.get().ca_bundle or super()._ca_bundle()
