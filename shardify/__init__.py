"""Convert video datasets with per-frame cameras into WebDataset shards."""

from shardify.common.errors import ShardifyError
from shardify.common.own_loaders import join_loaders
from shardify.convert.run import convert
from shardify.format import Conventions, Credit
from shardify.format.frames import open_frames as open
from shardify.sources import Camera, Frame, Scene, Source
from shardify.sources.support.video.frames import video_pictures

__all__ = [
    "Camera",
    "Conventions",
    "Credit",
    "Frame",
    "Scene",
    "ShardifyError",
    "Source",
    "convert",
    "join_loaders",
    "open",
    "video_pictures",
]
