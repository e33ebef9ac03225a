"""Lens, crop, resize, colour and noise in torch: one code path for the CPU and the GPU."""

from loaders.augment.augmenter import Augmenter
from loaders.augment.config import (
    PRESETS,
    AugmentConfig,
    BrightnessContrast,
    ColourJitter,
    Gamma,
    GaussianNoise,
    Jpeg,
    Lens,
    Monochrome,
    Photometric,
    Resize,
    SensorNoise,
    ToneCurve,
    load_config,
)

__all__ = [
    "PRESETS",
    "AugmentConfig",
    "Augmenter",
    "BrightnessContrast",
    "ColourJitter",
    "Gamma",
    "GaussianNoise",
    "Jpeg",
    "Lens",
    "Monochrome",
    "Photometric",
    "Resize",
    "SensorNoise",
    "ToneCurve",
    "load_config",
]
