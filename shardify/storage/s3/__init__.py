"""S3, and the stores that speak its protocol."""

from shardify.storage.s3.store import S3Store

__all__ = ["S3Store"]
