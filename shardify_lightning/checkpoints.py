"""Resuming a fit at exactly the batch that its checkpoint ended before."""

from collections.abc import Mapping, Sequence
from typing import Any

IN_EVERY_STATE = frozenset({"consumed", "slots", "shuffle_window"})


def loader_states(fit_loop: Mapping[str, Any]) -> Sequence[Any]:
    """Of the training loaders that have one, in order. Empty unless one is a ClipLoader's."""
    states = fit_loop.get("state_dict", {}).get("combined_loader", [])
    ours = any(isinstance(state, dict) and state.keys() >= IN_EVERY_STATE for state in states)
    return states if ours else []


def close_finished_epoch(fit_loop: Mapping[str, Any]) -> None:
    """A checkpoint from between two epochs still counts the batches of the first.

    Under `max_steps`, Lightning takes them for the second's, and skips nearly all of that epoch.
    """
    epochs, batches = fit_loop["epoch_progress"], fit_loop["epoch_loop.batch_progress"]
    if batches["is_last_batch"] and epochs["total"]["started"] == epochs["total"]["processed"]:
        for counts in (epochs["total"], epochs["current"]):
            counts["completed"] = counts["processed"]
        batches.update(current=dict.fromkeys(batches["current"], 0), is_last_batch=False)
