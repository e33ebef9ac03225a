"""Stages for webdataset pipelines of your own, and one ready pipeline. See docs/webdataset.md."""

from loaders.wds.ready import pipeline
from loaders.wds.stages import clips, collate, decode, shard_urls

__all__ = ["clips", "collate", "decode", "pipeline", "shard_urls"]
