"""The stored format, in one place. docs/format.md describes it."""

from shardify.format.columns import Column
from shardify.format.dataset import Dataset, StoredScene
from shardify.format.manifest import Credit, Manifest
from shardify.kinds import Conventions

__all__ = ["Column", "Conventions", "Credit", "Dataset", "Manifest", "StoredScene"]
