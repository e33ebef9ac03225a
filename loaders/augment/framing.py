"""Drawing each shot's crop, zoom, flip and lens."""

import math

import numpy as np

from loaders.augment.cameras import (
    FrameCameras,
    Lenses,
    NextCameras,
    SourceCameras,
    focal_and_centre,
    reach_of,
)
from loaders.augment.config import AugmentConfig, Lens, Resize
from loaders.augment.distributions import between
from loaders.augment.geometry import Geometry, crop_box, make_geometry
from loaders.augment.lens import draw_lenses, refocused
from shardify.common.arrays import Flags, Floats, Size
from shardify.common.errors import SettingError
from shardify.common.keyed import Keys
from shardify.lenses import Projection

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
    frames, sizes = source.frames, source.sizes
    if config.crop_to_principal_point:
        sizes = _room_around_principal_points(source)
    box = _draw_box(config, size, keys.child("framing"), sizes)
    flipped = flip_keys.child("flip").uniform()[0] < config.flip * config.flip_chance

    def boxes(cameras: FrameCameras) -> Floats:
        """(C, T, 4), for the shots' `box` as it is now."""
        own = box.repeat(cameras.K.shape[1] // box.shape[1], axis=1)
        if config.crop_to_principal_point:
            own[..., :2] = _principal_points(cameras, source.sizes) - own[..., 2:] / 2
        return own

    def geometry(cameras: FrameCameras, drawn: Lenses, following: Geometry | None) -> Geometry:
        free = cameras.becomes_pinhole(config.rectify)
        lenses, undone = drawn.where(free, cameras.lenses), cameras.lenses.where(free)
        return make_geometry(
            size,
            boxes(cameras).reshape(-1, 4),
            flipped.repeat(free.shape[1]),
            (free & ~(lenses.is_none & undone.is_none)).reshape(-1),
            cameras.K.reshape(-1, 3, 3),
            lenses.reshape(-1),
            undone.reshape(-1),
            following,
        )

    free = frames.becomes_pinhole(config.rectify)
    drawn = Lenses.none(*free.shape)
    if config.lens and free.any():
        drawn = _draw_lenses(config.lens, keys.child("lens"), boxes(frames), source, free)
        if config.lens.no_border:
            box = _zoomed(box, _zoom_without_border(boxes(frames), source, drawn, free)[:, None])
    following = None
    if ahead := source.following:
        following = geometry(ahead.frames, _next_lenses(frames.K, drawn, ahead), None)
    return geometry(frames, drawn, following)


def _principal_points(cameras: FrameCameras, sizes: Floats) -> Floats:
    """(C, T, 2); the middle of the picture for an unknown camera."""
    centre = cameras.K[..., :2, 2]
    return np.where(np.isnan(centre), sizes[..., ::-1] / 2, centre)


def _room_around_principal_points(source: SourceCameras) -> Floats:
    """For each shot, the largest (H, W) that can be centred in all its frames.

    In a shot of several sizes, each frame has its own.
    """
    centre = _principal_points(source.frames, source.sizes)[..., ::-1]
    room = 2 * np.minimum(centre, source.sizes - centre)
    if (room < 1).any():
        raise SettingError(
            "augment: a principal point lies outside its picture, so no crop can centre it. "
            "Leave out that scene, or `crop_to_principal_point`."
        )
    has_one_size = (source.sizes == source.sizes[:, :1]).all(axis=(1, 2), keepdims=True)
    return np.where(has_one_size, room.min(axis=1, keepdims=True), room)


def _draw_box(config: AugmentConfig, size: Size, keys: Keys, sizes: Floats) -> Floats:
    """One draw for each shot, in shares of each of its `sizes`."""
    crop, cut_x, cut_y, stretch, zoom = keys.uniform(5)[..., None]
    cut = np.trunc(config.crop * (2 * np.stack([cut_x, cut_y], axis=-1) - 1) * sizes[..., ::-1])
    cut[crop[:, 0] >= config.crop_chance] = 0
    box = crop_box(sizes, size, cut, stretch < config.stretch * config.stretch_chance)
    if config.zoom == (1, 1):
        return box
    least, most = map(math.log, config.zoom)
    return _zoomed(box, np.exp(between(zoom, (least, most))))


def _zoomed(box: Floats, zoom: Floats) -> Floats:
    extent = box[..., 2:] / zoom[..., None]
    return np.concatenate([box[..., :2] + (box[..., 2:] - extent) / 2, extent], axis=-1)


def _mean_focal(K: Floats) -> Floats:
    return np.asarray(focal_and_centre(K)[0].mean(axis=-1))


def _draw_lenses(
    config: Lens, keys: Keys, box: Floats, source: SourceCameras, free: Flags
) -> Lenses:
    """For the frames that are `free` to get one; the others have none."""
    K, length = source.frames.K, free.shape[1]
    if config.per_frame:
        keys = Keys(keys[:, None].child(np.arange(length)).values.reshape(-1))
    shape = len(keys.values), -1
    drawn = draw_lenses(
        config,
        keys,
        np.where(free, _mean_focal(K), np.nan).reshape(shape),
        np.broadcast_to(source.sizes, (*free.shape, 2)).reshape(*shape, 2),
        reach_of(box, K).reshape(shape),
    )
    return drawn.reshape(*free.shape).where(free)


def _next_lenses(K: Floats, drawn: Lenses, following: NextCameras) -> Lenses:
    """What the same draw gives each frame's successor."""
    same_draw = refocused(drawn, _mean_focal(following.frames.K) / _mean_focal(K))
    in_clip = drawn[:, np.roll(np.arange(K.shape[1]), -1)]
    return in_clip.where(following.in_clip, same_draw.where(~drawn.is_none))


def _zoom_without_border(box: Floats, source: SourceCameras, drawn: Lenses, free: Flags) -> Floats:
    """For each shot, the least zoom at which the outlines of its boxes see only the source."""
    along = np.tile(np.linspace(0, 1, OUTLINE_POINTS), 2)
    ends = np.repeat([0.0, 1.0], OUTLINE_POINTS)
    outline = np.concatenate([np.stack([along, ends], 1), np.stack([ends, along], 1)])
    focal, centre = focal_and_centre(source.frames.K)
    height, width = np.moveaxis(source.sizes, -1, 0)
    lens, undone = drawn.on_host, source.frames.lenses.where(free)
    unchanged = drawn.is_none & undone.is_none
    (fx, fy), (cx, cy) = np.moveaxis(focal, -1, 0), np.moveaxis(centre, -1, 0)
    into_source = Projection(np, fx, fy, cx, cy, undone.on_host)

    def fits(octaves: Floats) -> Flags:
        zoomed = _zoomed(box, 2 ** octaves[:, None])
        points = zoomed[..., :2] + outline[:, None, None] * zoomed[..., 2:]
        u, v = np.moveaxis((points - centre) / focal, -1, 0)
        with np.errstate(all="ignore"):
            direction = lens.unproject_unchecked(np, u, v) if lens else (u, v, 1.0)
            x, y = into_source.project(*direction)
        # Through K and back, the outline of an unchanged frame could round to just outside.
        x, y = np.where(unchanged, points[..., 0], x), np.where(unchanged, points[..., 1], y)
        inside = ((x >= 0) & (x <= width) & (y >= 0) & (y <= height)).all(axis=0)
        return np.asarray((inside | ~free).all(axis=1))

    low = np.zeros(len(box))
    high = np.where(fits(low), 0, MAX_ZOOM_OCTAVES)
    for _ in range(ZOOM_BISECTIONS):
        middle = (low + high) / 2
        enough = fits(middle)
        low, high = np.where(enough, low, middle), np.where(enough, middle, high)
    return 2**high
