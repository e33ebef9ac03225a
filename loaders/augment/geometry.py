"""Each frame's one mapping from output pixels to source pixels, and the camera that results.

All on the host, in float64. A box is (left, top, width, height) in the source.
"""

import math
from dataclasses import dataclass, fields
from typing import Any

import numpy as np

from loaders.augment.camera import undistort
from loaders.augment.config import AugmentConfig, Resize
from loaders.augment.distributions import between
from loaders.augment.lens import draw_lenses
from shardify.common.arrays import Flags, Floats
from shardify.common.keyed import Keys

Size = tuple[int, int]

TANGENTIAL_STEPS = 2
MIRROR = np.array([-1.0, 1, 1, 1])


@dataclass(frozen=True, eq=False)
class Geometry:
    """One row for each frame."""

    size: Size
    box: Floats
    flipped: Flags
    new_lens: Flags
    """Whether `distortion` is to be applied, as opposed to being in the source already."""
    K: Floats
    distortion: Floats
    image_from_source: Floats

    def __getitem__(self, rows: Any) -> "Geometry":
        return Geometry(self.size, *(getattr(self, field.name)[rows] for field in fields(self)[1:]))

    @property
    def reduction(self) -> Floats:
        """Source pixels per output pixel, along (x, y)."""
        return self.box[:, 2:] / self.size[::-1]

    def mirror_poses(self, world_from_camera: Floats) -> Floats:
        """A flipped picture shows the world with x negated, which keeps rotations proper."""
        mirrored = world_from_camera * MIRROR * MIRROR[:, None]
        return np.where(self.flipped[:, None, None], mirrored, world_from_camera)


def size_for_aspect(config: Resize, aspect: float) -> Size:
    width = math.sqrt(config.area / aspect)
    steps = (max(1, round(side / config.multiple)) for side in (aspect * width, width))
    return next(steps) * config.multiple, next(steps) * config.multiple


def crop_box(source: Floats, size: Size, cut: Floats, stretch: Flags) -> Floats:
    """Cut `cut` (x, y) pixels off the start (if negative) or the end, then crop to `size`'s shape.

    `source` is (H, W), and all have the same leading axes.
    """
    extent = source[..., ::-1] - np.abs(cut)
    excess = np.rint(extent - extent[..., ::-1] * size[::-1] / size).clip(0, extent - 1)
    excess = np.where(stretch[..., None], 0, excess)
    return np.concatenate([np.maximum(-cut, 0) + excess // 2, extent - excess], axis=-1)


def make_geometry(
    size: Size, box: Floats, flipped: Flags, new_lens: Flags, K: Floats, distortion: Floats
) -> Geometry:
    """`K` is the source's, and `distortion` that of the unflipped picture."""
    scale = np.array(size[::-1]) / box[:, 2:]
    shift = -box[:, :2] * scale
    sign = np.where(flipped, -1.0, 1.0)
    affine = np.zeros((len(box), 3, 3))
    affine[:, 0, 0], affine[:, 1, 1], affine[:, 2, 2] = sign * scale[:, 0], scale[:, 1], 1
    affine[:, 0, 2] = np.where(flipped, size[1] - shift[:, 0], shift[:, 0])
    affine[:, 1, 2] = shift[:, 1]
    K, distortion = affine @ K, distortion.copy()
    K[:, 0, 0] *= sign
    distortion[:, 3] *= sign
    return Geometry(size, box, flipped, new_lens, K, distortion, affine)


def draw_geometry(
    config: AugmentConfig,
    size: Size,
    keys: Keys,
    flip_keys: Keys,
    source: Floats,
    K: Floats,
    distortion: Floats,
) -> Geometry:
    """For C clips of T frames: `source` is (C, 2), `K` (C, T, 3, 3) and `distortion` (C, T, 4)."""
    clips, length = K.shape[:2]
    crop, cut_x, cut_y, stretch, zoom = keys.child("framing").uniform(5)
    cut = np.trunc(config.crop * (2 * np.stack([cut_x, cut_y], axis=1) - 1) * source[:, ::-1])
    cut[crop >= config.crop_chance] = 0
    box = crop_box(source, size, cut, stretch < config.stretch * config.stretch_chance)
    if config.zoom != (1, 1):
        box = _zoomed(
            box, np.exp(between(zoom, (math.log(config.zoom[0]), math.log(config.zoom[1]))))
        )
    flipped = flip_keys.child("flip").uniform()[0] < config.flip * config.flip_chance

    # An image whose distortion is unknown or not zero gets no second lens.
    new_lens = (distortion == 0).all(axis=-1) & ~np.isnan(K[..., 0, 0]) & (config.lens is not None)
    if config.lens and new_lens.any():
        focal, centre = K[..., (0, 1), (0, 1)], K[..., :2, 2]
        corners = np.stack([box[:, None, :2] - centre, (box[:, :2] + box[:, 2:])[:, None] - centre])
        reach = np.linalg.norm(np.abs(corners).max(axis=0) / focal, axis=-1)
        lens_keys = keys.child("lens")
        if config.lens.per_frame:
            lens_keys = Keys(lens_keys[:, None].child(np.arange(length)).values.reshape(-1))
        shape = (len(lens_keys.values), -1)
        drawn = draw_lenses(
            config.lens,
            lens_keys,
            np.where(new_lens, focal.mean(axis=-1), np.nan).reshape(shape),
            source.repeat(length, axis=0).reshape(*shape, 2),
            reach.reshape(shape),
        )
        distortion = np.where(new_lens[..., None], drawn.reshape(clips, length, 4), distortion)
        if config.lens.no_border:
            box = _zoomed(
                box, _zoom_without_border(box, source, focal, centre, distortion, new_lens)
            )
    return make_geometry(
        size,
        box.repeat(length, axis=0),
        flipped.repeat(length),
        new_lens.reshape(-1),
        K.reshape(-1, 3, 3),
        distortion.reshape(-1, 4),
    )


def _zoomed(box: Floats, zoom: Floats) -> Floats:
    extent = box[:, 2:] / zoom[:, None]
    return np.concatenate([box[:, :2] + (box[:, 2:] - extent) / 2, extent], axis=1)


def _zoom_without_border(
    box: Floats, source: Floats, focal: Floats, centre: Floats, distortion: Floats, new_lens: Flags
) -> Floats:
    """For each clip, the least zoom at which the box's outline sees only the source."""
    along, ends = np.tile(np.linspace(0, 1, 33), 2), np.repeat([0.0, 1.0], 33)
    outline = np.concatenate([np.stack([along, ends], 1), np.stack([ends, along], 1)])[
        :, None, None
    ]
    lens = tuple(np.moveaxis(distortion, -1, 0))

    def fits(zoom: Floats) -> Flags:
        zoomed = _zoomed(box, zoom)[:, None]
        distorted = (zoomed[..., :2] + outline * zoomed[..., 2:] - centre) / focal
        with np.errstate(all="ignore"):
            x, y = undistort(distorted[..., 0], distorted[..., 1], lens, tangential_steps=1)
        pixels = np.stack([x, y], axis=-1) * focal + centre
        inside = ((pixels >= 0) & (pixels <= source[:, None, ::-1])).all(axis=(0, 3))
        return np.asarray((inside | ~new_lens).all(axis=1))

    low, high = np.zeros(len(box)), np.where(fits(np.ones(len(box))), 0, 3.0)  # powers of two
    for _ in range(13):
        middle = (low + high) / 2
        enough = fits(2**middle)
        low, high = np.where(enough, low, middle), np.where(enough, middle, high)
    return 2**high
