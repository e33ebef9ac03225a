"""Where a loader stands, as a few flat values that are the same on every rank."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

from loaders.plan import Layout
from shardify.common.errors import SettingError

STATE_VERSION = 1


@dataclass
class Position:
    epoch: int = 0
    consumed: int = 0
    """Clips of this epoch that all ranks together have handed out."""
    layout: Layout | None = None
    """Fixed once the epoch has begun, so that it outlives a change of batch size."""
    restart_at: int | None = None
    """Once a pass has begun here: the epoch that another pass starts, from its beginning."""


def save_state(identity: Mapping[str, Any], position: Position, layout: Layout) -> dict[str, Any]:
    where = {"epoch": position.epoch, "consumed": position.consumed}
    return {"version": STATE_VERSION, **identity, **where, **asdict(layout)}


def load_state(identity: Mapping[str, Any], state: Mapping[str, Any]) -> tuple[Position, Layout]:
    expected = save_state(identity, Position(), Layout(0, 0, 0))
    if state.get("version") != STATE_VERSION or expected.keys() - state.keys():
        raise SettingError(
            f"This is not a ClipLoader state of version {STATE_VERSION}. "
            "Pass what `loader.state_dict()` returned, whole."
        )
    differences = [f"{k} was {state[k]}, now {v}" for k, v in identity.items() if state[k] != v]
    if len(differences) == 1 and state["clips"] != identity["clips"]:
        differences.append("other `fields` leave out other scenes")
    if differences:
        raise SettingError(
            f"The saved state belongs to another loader: {'; '.join(differences)}. Use the same "
            "data and settings, or begin a fresh epoch with `set_epoch` instead."
        )
    layout = Layout(int(state["length"]), int(state["slots"]), int(state["shuffle_window"]))
    consumed = int(state["consumed"])
    return Position(int(state["epoch"]), consumed, layout if consumed else None), layout
