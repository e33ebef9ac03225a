"""Drawing the colour and noise effects on the host, and running them in order."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor

from loaders.augment import colour, noise
from loaders.augment.config import Photometric
from loaders.augment.distributions import between, normal
from loaders.augment.rows import put_rows, runs_on_cpu, take_rows
from shardify.common.arrays import Flags, Floats
from shardify.common.keyed import Keys

CHROMA_SHOWS_BELOW = 1.5
"""The reduction beyond which halved chroma is no longer seen."""
NOISE_STRIDE = 2_592_223
"""Odd, so that no two frames of a clip get the same part of the bank."""


@dataclass(frozen=True, eq=False)
class Effect:
    apply: Callable[[Tensor, Floats], Tensor]
    """It keeps colours within [0, 1]."""
    chosen: Flags
    draws: Floats
    harmless: bool = False
    """Whether the frames that are not chosen have draws that would leave them as they are."""

    def __getitem__(self, rows: Any) -> "Effect":
        return Effect(self.apply, self.chosen[rows], self.draws[rows], self.harmless)


def draw_effects(config: Photometric, keys: Keys, length: int, reduction: Floats) -> list[Effect]:
    """For clips of `length` frames. `reduction` and the results have a row for each frame."""
    time = np.arange(length)
    frame_keys = keys.child("colour")[:, None].child(time * config.per_frame)
    uniform = iter(frame_keys.uniform(40).reshape(8, 5, -1))
    starts = keys.child("noise").uniform(2)[..., None] * noise.BANK_SIZE // 1
    offsets = ((starts + time * NOISE_STRIDE) % noise.BANK_SIZE).reshape(2, -1)
    effects = []

    def add(apply: Callable[[Tensor, Floats], Tensor], chosen: Flags, *draws: Any) -> None:
        effects.append(Effect(apply, chosen, np.column_stack(draws)))

    u = next(uniform)
    if gamma := config.gamma:
        chosen = u[0] < gamma.chance
        exponent = np.where(chosen, between(u[1], gamma.exponent), 1)
        effects.append(Effect(colour.gamma, chosen, exponent[:, None], harmless=True))
    u = next(uniform)
    if tone := config.tone_curve:
        low, high = (tone.std * normal(u[1:3]) + [[tone.low_mean], [tone.high_mean]]).clip(0, 1)
        add(colour.tone_curve, u[0] < tone.chance, low, high)
    u = next(uniform)
    if level := config.brightness_contrast:
        values = between(u[1], level.brightness), between(u[2], level.contrast)
        add(colour.brightness_contrast, u[0] < level.chance, *values)
    u = next(uniform)
    if jitter := config.colour_jitter:
        ranges = jitter.brightness, jitter.contrast, jitter.saturation, jitter.hue
        add(colour.colour_jitter, u[0] < jitter.chance, *map(between, u[1:], ranges))
    u = next(uniform)
    if mono := config.monochrome:
        is_sepia = u[0] < mono.sepia_chance
        add(colour.monochrome, u[0] < mono.grey_chance + mono.sepia_chance, is_sepia)
    u = next(uniform)
    if gauss := config.gaussian_noise:
        chosen = u[0] < gauss.chance
        draws = np.column_stack([chosen * between(u[1], gauss.variance), offsets[0], reduction])
        effects.append(Effect(noise.gaussian_noise, chosen, draws, harmless=True))
    u = next(uniform)
    if jpeg := config.jpeg:
        for halved in (True, False):
            chosen = (u[0] < jpeg.chance) & ((reduction < CHROMA_SHOWS_BELOW) == halved)
            quality = between(u[1], jpeg.quality).round()
            add(partial(noise.jpeg, halve_chroma=halved), chosen, quality, reduction)
    u = next(uniform)
    if sensor := config.sensor_noise:
        values = between(u[1], sensor.intensity), between(u[2], sensor.hue)
        add(noise.sensor_noise, u[0] < sensor.chance, *values, offsets[1], reduction)
    return effects


def apply_effects(rgb: Tensor, effects: list[Effect]) -> Tensor:
    """Overwrites `rgb`. The host knows who drew an effect, so the others cost nothing."""
    for effect in effects:
        rows = effect.chosen.nonzero()[0]
        # On an accelerator, picking frames out and putting them back costs more than one pass.
        if len(rows) == len(rgb) or (len(rows) and effect.harmless and not runs_on_cpu(rgb.device)):
            rgb = effect.apply(rgb, effect.draws)
        elif len(rows):
            put_rows(rgb, rows, effect.apply(take_rows(rgb, rows), effect.draws[rows]))
    return rgb
