"""Convert video datasets with per-frame cameras into WebDataset shards."""

from shardify.convert.run import convert
from shardify.sources import Camera, Frame, Scene, Source
from shardify.storage import ShardifyError

__all__ = ["Camera", "Frame", "Scene", "ShardifyError", "Source", "convert"]
