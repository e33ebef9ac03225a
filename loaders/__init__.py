"""Stream clips from shardify datasets into training."""

from loaders.augment import AugmentConfig, Augmenter
from loaders.batch import Batch
from loaders.clip_loader import ClipLoader
from loaders.submission import original_intrinsics, write_submission
from loaders.tracks import query_tracks

__all__ = [
    "AugmentConfig",
    "Augmenter",
    "Batch",
    "ClipLoader",
    "original_intrinsics",
    "query_tracks",
    "write_submission",
]
