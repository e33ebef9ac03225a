"""A loader's position as a few flat values, which are the same on every rank."""

from collections.abc import Mapping
from typing import Any

from loaders.sampling.cursor import Position
from loaders.sampling.order import MIX_BLOCK, EpochLayout
from shardify.common.errors import SettingError

MIX_BLOCK_OF_VERSION = {1: 2**62, 2: MIX_BLOCK}
"""They differ only in this: version 1 shuffles a mix's whole epoch at once."""


def save_state(
    identity: Mapping[str, Any], position: Position, layout: EpochLayout
) -> dict[str, Any]:
    version = next(v for v, block in MIX_BLOCK_OF_VERSION.items() if block == layout.mix_block)
    return {
        "version": version,
        **identity,
        "epoch": position.epoch,
        "consumed": position.consumed,
        "length": layout.length,
        "slots": layout.global_batch,
        "shuffle_window": layout.shuffle_window,
        **({"runs": layout.runs} if layout.runs else {}),
        **({"steps": layout.steps, "step": position.steps_taken} if layout.steps else {}),
    }


def load_state(
    identity: Mapping[str, Any], state: Mapping[str, Any]
) -> tuple[Position, EpochLayout]:
    expected = save_state(identity, Position(), EpochLayout(0, 0, 0))
    if not isinstance(state, Mapping) or expected.keys() - state.keys():
        raise SettingError(
            "This is not a ClipLoader's state. Pass what `loader.state_dict()` returned, whole."
        )
    if state["version"] not in MIX_BLOCK_OF_VERSION:
        raise SettingError(f"The saved state has version {state['version']}. Upgrade shardify.")
    differences = [f"{k} was {state[k]}, now {v}" for k, v in identity.items() if state[k] != v]
    if len(differences) == 1 and state["clips"] != identity["clips"]:
        differences.append(
            "other `fields` leave out other scenes, or `where`, `weight_by`, `fill_views` or "
            "`sampling` differs"
        )
    if differences:
        raise SettingError(
            f"The saved state belongs to another loader: {'; '.join(differences)}. Use the same "
            "data and settings, or begin a fresh epoch with `set_epoch` instead."
        )
    layout = EpochLayout(
        int(state["length"]),
        int(state["slots"]),
        int(state["shuffle_window"]),
        MIX_BLOCK_OF_VERSION[state["version"]],
        int(state.get("runs", 0)),
        int(state.get("steps", 0)),
    )
    consumed = int(state["consumed"])
    step = int(state.get("step", 0))
    return Position(int(state["epoch"]), consumed, step, layout if consumed else None), layout
