"""A boto3 client that suits a bucket: on AWS, on S3 Express or on a look-alike."""

import os
import re
from dataclasses import dataclass
from typing import Any

import boto3
import botocore
import botocore.session
from botocore.config import Config

from shardify.common.errors import SettingError
from shardify.storage.retry import timeout_seconds
from shardify.storage.transport import first_set, system_ca_bundle

REQUESTER_PAYS = "SHARDIFY_REQUESTER_PAYS"

_AWS_ENDPOINT = re.compile(r"https://s3[\w.-]*\.amazonaws\.com(\.cn)?/?")
_EXPRESS_ZONE = re.compile(r".*--([a-z]{2})([ns][ew]|[nsewc])(\d)-[\w-]+--x-s3")
_DIRECTIONS = {"n": "north", "s": "south", "e": "east", "w": "west", "c": "central"}


@dataclass(frozen=True)
class Connection:
    client: Any
    anonymous: bool
    ca_bundle: str


def connect(bucket: str, region: str | None) -> Connection:
    core = botocore.session.Session()
    session = boto3.Session(botocore_session=core)
    anonymous = session.get_credentials() is None
    ca_bundle = (
        core.get_config_variable("ca_bundle")
        or first_set("REQUESTS_CA_BUNDLE")
        or system_ca_bundle()
    )
    region = region or _express_region(bucket) or first_set("AWS_REGION") or session.region_name
    # Left alone, botocore signs URLs with version 2. Told otherwise, it opens no Express session.
    signature = None if is_express(bucket) else "s3v4"

    def client(**settings: Any) -> Any:
        config = Config(
            signature_version=botocore.UNSIGNED if anonymous else signature,
            connect_timeout=timeout_seconds(),
            read_timeout=timeout_seconds(),
            retries={"mode": "standard", "total_max_attempts": 2},
            max_pool_connections=64,
            **settings,
        )
        return session.client("s3", region or "us-east-1", verify=ca_bundle, config=config)

    configured = client().meta
    if _AWS_ENDPOINT.fullmatch(configured.endpoint_url):
        # Otherwise URLs are signed for the global host, which new buckets and regions do not serve.
        regional = {"addressing_style": "virtual", "us_east_1_regional_endpoint": "regional"}
        chosen = {k: v for k, v in (configured.config.s3 or {}).items() if v != "auto"}
        return Connection(client(s3=regional | chosen), anonymous, ca_bundle)
    # Many look-alikes reject the newer checksums. The signature covers each body's SHA-256 anyway.
    checksums = (
        first_set("AWS_REQUEST_CHECKSUM_CALCULATION")
        or core.get_scoped_config().get("request_checksum_calculation")
        or "when_required"
    )
    look_alike = client(
        request_checksum_calculation=checksums, response_checksum_validation="when_required"
    )
    return Connection(look_alike, anonymous, ca_bundle)


def is_express(bucket: str) -> bool:
    return bucket.endswith("--x-s3")


def _express_region(bucket: str) -> str | None:
    """An Express bucket has a host only in the region that its name tells: usw2 is us-west-2."""
    if not (zone := _EXPRESS_ZONE.fullmatch(bucket)):
        return None
    return f"{zone[1]}-{''.join(_DIRECTIONS[letter] for letter in zone[2])}-{zone[3]}"


def requester_pays() -> bool:
    value = os.environ.get(REQUESTER_PAYS, "").lower()
    if value not in ("", "0", "false", "1", "true"):
        raise SettingError(
            f"{REQUESTER_PAYS} is {value!r}. Set it to 1 to pay for your requests, or to 0."
        )
    return value in ("1", "true")
