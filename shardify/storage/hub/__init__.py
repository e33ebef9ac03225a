"""Dataset repositories on the Hugging Face Hub."""

from shardify.storage.hub.store import HubStore

__all__ = ["HubStore"]
