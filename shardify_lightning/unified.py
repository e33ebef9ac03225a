"""The callback for the `lightning` package."""

from lightning.pytorch import Callback

from shardify_lightning.hooks import ClipLoaderHooks


class ClipLoaderCallback(ClipLoaderHooks, Callback):
    """Does nothing unless the trainer uses a ClipLoader."""
