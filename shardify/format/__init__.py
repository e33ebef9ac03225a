"""The stored format, in one place. docs/format.md describes it."""

from shardify.format.dataset import Dataset, StoredScene
from shardify.format.manifest import Conventions, Credit, Manifest

__all__ = ["Conventions", "Credit", "Dataset", "Manifest", "StoredScene"]
