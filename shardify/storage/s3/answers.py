"""What S3's refusals mean."""

import html
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from urllib3 import BaseHTTPResponse

from shardify.common.errors import MissingFileError, StorageError
from shardify.storage.retry import TransientError
from shardify.storage.s3.client import REQUESTER_PAYS
from shardify.storage.transport import answer, passing_fault

_PASSING = ("RequestTimeout", "BadDigest", "XAmzContentSHA256Mismatch", "OperationAborted")
_RENEW = "Renew your AWS credentials, or check that they are for this endpoint."
_FREE_SPACE = "Free some space there, or have the quota raised."
_REMEDIES = {
    "ExpiredToken": _RENEW,
    "InvalidAccessKeyId": _RENEW,
    "InvalidToken": _RENEW,
    "SignatureDoesNotMatch": _RENEW,
    "RequestTimeTooSkewed": "Set this machine's clock.",
    "InvalidObjectState": "Restore the file from its archive storage class.",
    "InvalidRegionName": "Set AWS_REGION to a region that this store knows.",
    "QuotaExceeded": _FREE_SPACE,
    "XMinioStorageFull": _FREE_SPACE,
}


@dataclass(frozen=True)
class Refusal:
    status: int
    headers: Mapping[str, str]
    fields: Mapping[str, str]

    @classmethod
    def of_response(cls, response: BaseHTTPResponse) -> "Refusal":
        # Only these: the rest of the body may echo keys and signatures.
        body = response.read().decode(errors="replace")
        fields = re.findall(r"<(Code|Message|Region)>([^<]*)</", body)
        return cls(response.status, response.headers, {k: html.unescape(v) for k, v in fields})

    @classmethod
    def of_client_error(cls, error: Any) -> "Refusal":
        metadata = error.response["ResponseMetadata"]
        return cls(metadata["HTTPStatusCode"], metadata["HTTPHeaders"], error.response["Error"])

    @property
    def code(self) -> str:
        return self.fields.get("Code") or ""

    @property
    def region(self) -> str | None:
        """Where the bucket is said to be. It goes into a host's name, so it must be a word."""
        region = self.headers.get("x-amz-bucket-region") or self.fields.get("Region") or ""
        return region if re.fullmatch(r"[A-Za-z0-9-]+", region) else None

    @property
    def is_misdirected(self) -> bool:
        return 300 <= self.status < 400 or self.code == "IllegalLocationConstraintException"

    def explain(self, place: str, bucket: str, *, anonymous: bool, pays: bool) -> Exception:
        said = ": ".join(filter(None, (self.code, self.fields.get("Message"))))
        if fault := passing_fault(self.status, self.headers, said):
            return fault
        if self.code in _PASSING:
            return TransientError(f"the server answers {answer(self.status, said)}")
        if self.code == "NoSuchBucket":
            return StorageError(
                f"{place}: there is no bucket {bucket}. Check its name, or make it."
            )
        if self.status == 404 and self.code != "NoSuchUpload":
            return MissingFileError(f"{place} does not exist.")
        remedy = self._remedy(anonymous=anonymous, pays=pays)
        return StorageError(f"S3 refuses {place} ({answer(self.status, said)}). {remedy}")

    def _remedy(self, *, anonymous: bool, pays: bool) -> str:
        if self.code in _REMEDIES:
            return _REMEDIES[self.code]
        if self.is_misdirected:
            return "Redirects are not followed: set AWS_REGION or AWS_ENDPOINT_URL to the bucket's."
        if self.status not in (401, 403):
            return "Check the bucket's settings, and that the store supports this request."
        if anonymous:
            return (
                "It is not public, and no AWS credentials were found. Run `aws configure`, or set "
                "AWS_PROFILE, or AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY."
            )
        rights = "Check that it exists, and that you may list, read and, in a destination, write."
        if pays:
            return rights
        return f"{rights} If the bucket is requester-pays, {REQUESTER_PAYS}=1 accepts the charges."
