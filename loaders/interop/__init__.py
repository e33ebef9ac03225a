"""Other projects' interfaces: trainers, multi-view models' batches, and the InFlux leaderboard."""

from loaders.interop.multiview import mapanything, vggt

__all__ = ["mapanything", "vggt"]
