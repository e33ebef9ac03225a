"""What a field means. Each kind is one module here, and is found by itself."""

from shardify.kinds.base import KINDS, Conventions, Kind, MapKind
from shardify.kinds.depth import Depth
from shardify.kinds.mapping import PixelMapping
from shardify.kinds.normal import Normal

__all__ = ["KINDS", "Conventions", "Depth", "Kind", "MapKind", "Normal", "PixelMapping"]
