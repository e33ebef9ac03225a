"""Convert video datasets with per-frame cameras into WebDataset shards."""

from shardify.common.errors import ShardifyError
from shardify.convert.run import convert
from shardify.sources import Camera, Frame, Scene, Source

__all__ = ["Camera", "Frame", "Scene", "ShardifyError", "Source", "convert"]
