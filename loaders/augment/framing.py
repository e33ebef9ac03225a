"""Drawing each shot's crop, zoom, flip and lens."""

import math

import numpy as np

from loaders.augment.cameras import NextCameras, SourceCameras
from loaders.augment.config import AugmentConfig, Lens, Resize
from loaders.augment.distributions import between
from loaders.augment.geometry import Geometry, crop_box, make_geometry
from loaders.augment.lens import draw_lenses, refocused
from shardify.common.arrays import Flags, Floats, Size
from shardify.common.keyed import Keys
from shardify.lenses import MAX_PARAMETERS, OpenCv

OUTLINE_POINTS = 33
"""On each side."""
MAX_ZOOM_OCTAVES, ZOOM_BISECTIONS = 3.0, 13


def size_for_aspect(config: Resize, aspect: float) -> Size:
    width = math.sqrt(config.area / aspect)
    down, across = (max(1, round(side / config.multiple)) for side in (aspect * width, width))
    return down * config.multiple, across * config.multiple


def draw_geometry(
    config: AugmentConfig, size: Size, keys: Keys, flip_keys: Keys, source: SourceCameras
) -> Geometry:
    """`keys` and `flip_keys` have one for each shot."""
    length = source.K.shape[1]
    box = _draw_box(config, size, keys.child("framing"), source.sizes)
    flipped = flip_keys.child("flip").uniform()[0] < config.flip * config.flip_chance
    new_lens, parameters = source.is_pinhole & (config.lens is not None), source.lens_parameters
    if config.lens and new_lens.any():
        drawn = _draw_lenses(config.lens, keys.child("lens"), box, source)
        parameters = np.where(new_lens[..., None], _padded(drawn), parameters)
        if config.lens.no_border:
            box = _zoomed(box, _zoom_without_border(box, source, drawn))

    def by_frame(new: Flags, K: Floats, lens: Floats, following: Geometry | None) -> Geometry:
        return make_geometry(
            size,
            box.repeat(length, axis=0),
            flipped.repeat(length),
            new.reshape(-1),
            K.reshape(-1, 3, 3),
            np.where(new, 0, source.lens_model).reshape(-1),
            lens.reshape(-1, MAX_PARAMETERS),
            following,
        )

    following = None
    if source.following:
        next_new, next_lens = _next_lenses(source.K, new_lens, parameters, source.following)
        following = by_frame(next_new, source.following.K, next_lens, None)
    return by_frame(new_lens, source.K, parameters, following)


def _draw_box(config: AugmentConfig, size: Size, keys: Keys, sizes: Floats) -> Floats:
    crop, cut_x, cut_y, stretch, zoom = keys.uniform(5)
    cut = np.trunc(config.crop * (2 * np.stack([cut_x, cut_y], axis=1) - 1) * sizes[:, ::-1])
    cut[crop >= config.crop_chance] = 0
    box = crop_box(sizes, size, cut, stretch < config.stretch * config.stretch_chance)
    if config.zoom == (1, 1):
        return box
    least, most = map(math.log, config.zoom)
    return _zoomed(box, np.exp(between(zoom, (least, most))))


def _zoomed(box: Floats, zoom: Floats) -> Floats:
    extent = box[:, 2:] / zoom[:, None]
    return np.concatenate([box[:, :2] + (box[:, 2:] - extent) / 2, extent], axis=1)


def _focal_and_centre(K: Floats) -> tuple[Floats, Floats]:
    return K[..., (0, 1), (0, 1)], K[..., :2, 2]


def _padded(coefficients: Floats) -> Floats:
    zeros = np.zeros((*coefficients.shape[:-1], MAX_PARAMETERS - coefficients.shape[-1]))
    return np.concatenate([coefficients, zeros], axis=-1)


def _draw_lenses(config: Lens, keys: Keys, box: Floats, source: SourceCameras) -> Floats:
    """(C, T, 4); meaningless where the source is no pinhole."""
    shots, length = source.K.shape[:2]
    focal, centre = _focal_and_centre(source.K)
    corners = np.stack([box[:, :2], box[:, :2] + box[:, 2:]])[:, :, None]
    reach = np.linalg.norm(np.abs(corners - centre).max(axis=0) / focal, axis=-1)
    if config.per_frame:
        keys = Keys(keys[:, None].child(np.arange(length)).values.reshape(-1))
    shape = len(keys.values), -1
    drawn = draw_lenses(
        config,
        keys,
        np.where(source.is_pinhole, focal.mean(axis=-1), np.nan).reshape(shape),
        source.sizes.repeat(length, axis=0).reshape(*shape, 2),
        reach.reshape(shape),
    )
    return drawn.reshape(shots, length, 4)


def _next_lenses(
    K: Floats, new_lens: Flags, parameters: Floats, following: NextCameras
) -> tuple[Flags, Floats]:
    """Whether the same draw gives each frame's successor a lens, and which; else zeros."""
    focal, next_focal = (_focal_and_centre(k)[0].mean(axis=-1) for k in (K, following.K))
    same_draw = _padded(refocused(parameters[..., :4], next_focal / focal))
    in_clip = following.in_clip
    next_new = np.where(in_clip, np.roll(new_lens, -1, axis=1), new_lens & following.is_pinhole)
    lens = np.where(in_clip[..., None], np.roll(parameters, -1, axis=1), same_draw)
    return next_new, np.where(next_new[..., None], lens, 0)


def _zoom_without_border(box: Floats, source: SourceCameras, drawn: Floats) -> Floats:
    """For each shot, the least zoom at which the box's outline sees only the source."""
    along = np.tile(np.linspace(0, 1, OUTLINE_POINTS), 2)
    ends = np.repeat([0.0, 1.0], OUTLINE_POINTS)
    outline = np.concatenate([np.stack([along, ends], 1), np.stack([ends, along], 1)])
    focal, centre = _focal_and_centre(source.K)
    lens = OpenCv(*np.moveaxis(drawn, -1, 0))

    def fits(octaves: Floats) -> Flags:
        zoomed = _zoomed(box, 2**octaves)[:, None]
        points = zoomed[..., :2] + outline[:, None, None] * zoomed[..., 2:]
        with np.errstate(all="ignore"):
            x, y, _ = lens.unproject_unchecked(np, *np.moveaxis((points - centre) / focal, -1, 0))
        pixels = np.stack([x, y], axis=-1) * focal + centre
        inside = ((pixels >= 0) & (pixels <= source.sizes[:, None, ::-1])).all(axis=(0, 3))
        return np.asarray((inside | ~source.is_pinhole).all(axis=1))

    low = np.zeros(len(box))
    high = np.where(fits(low), 0, MAX_ZOOM_OCTAVES)
    for _ in range(ZOOM_BISECTIONS):
        middle = (low + high) / 2
        enough = fits(middle)
        low, high = np.where(enough, low, middle), np.where(enough, middle, high)
    return 2**high
