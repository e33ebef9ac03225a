"""The whole recipe: drawn on the host from keys, then rendered on any device."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from loaders.augment.config import Augment, AugmentConfig, load_config
from loaders.augment.distributions import between
from loaders.augment.geometry import Geometry, Size, draw_geometry, size_for_aspect
from loaders.augment.photometric import Step, draw_steps, run_steps
from loaders.augment.rows import Rows, as_slice, put_rows, take_rows, upload
from loaders.augment.warp import plan_warps, to_unit_float
from shardify.common.arrays import Floats
from shardify.common.errors import SettingError
from shardify.common.keyed import Keys
from shardify.format.fields import DEPTH_FIELDS, MAX_PIXELS, NORMAL_FIELDS

IMAGE_FIELDS = ("rgb", *DEPTH_FIELDS, *NORMAL_FIELDS, "instance")
CPU_PIXELS_AT_ONCE = 500_000
"""A whole batch's temporaries would fall out of the cache."""
Allocate = Callable[[Sequence[int], torch.dtype], Tensor]


@dataclass(frozen=True, eq=False)
class Draws:
    """All that chance decides, with one row for each frame."""

    geometry: Geometry
    steps: list[Step]

    def __getitem__(self, rows: Any) -> "Draws":
        return Draws(self.geometry[rows], [step[rows] for step in self.steps])


class Augmenter(torch.nn.Module):
    """Lens, crop, resize, colour and noise, with the labels kept true.

    In `eval()` mode it leaves out colour and noise.
    """

    def __init__(
        self,
        augment: Augment = "influx_pp",
        size: Sequence[int] | None = None,
        dtype: torch.dtype = torch.float32,
        rays: bool = False,
    ) -> None:
        super().__init__()
        self.config = load_config(augment)
        if size is not None and not (
            np.shape(size) == (2,)
            and np.asarray(size).dtype.kind in "iu"
            and min(size) > 0
            and math.prod(size) <= MAX_PIXELS
        ):
            raise SettingError(
                f"size={size!r} is not (H, W) of 1 to {MAX_PIXELS:,} pixels, such as (252, 448)."
            )
        if not isinstance(dtype, torch.dtype) or not (
            dtype == torch.uint8 or dtype.is_floating_point
        ):
            raise SettingError(
                f"dtype={dtype!r} cannot hold rgb. Use torch.uint8 or a torch float type."
            )
        self.size = None if size is None else (int(size[0]), int(size[1]))
        self.rgb_dtype, self.rays = dtype, rays
        self.is_idle = self.size is None and self.config == AugmentConfig()

    @property
    def sets_size(self) -> bool:
        return bool(self.size or self.config.resize)

    def forward(self, batch: Mapping[str, Any], seed: int) -> dict[str, Any]:
        """Augment a batch with ClipLoader's keys, whose leading axes are B, B T or B V T.

        It needs `K` and an image; without `distortion`, the images are taken to have none. Cameras
        that lie on the CPU spare a synchronisation. Give each rank and step its own `seed`.
        """
        names = [name for name in IMAGE_FIELDS if name in batch]
        if "K" not in batch or not names:
            raise SettingError(f"The batch needs `K` and one of {', '.join(IMAGE_FIELDS)}.")
        if "tracks" in batch or "bindings" in batch:
            raise SettingError("Tracks are augmented only by the loader: pass it `augment=`.")
        lead = tuple(batch["K"].shape[:-2])
        device, source = (
            batch[names[0]].device,
            (batch[names[0]].shape[-2], batch[names[0]].shape[-1]),
        )
        for name in names:
            expected = (*lead, *((3,) if name in ("rgb", *NORMAL_FIELDS) else ()), *source)
            if not lead or batch[name].shape != expected:
                raise SettingError(
                    f"`{name}` has the shape {tuple(batch[name].shape)}, but `K` of shape "
                    f"{tuple(batch['K'].shape)} calls for {expected}, with a batch axis first."
                )
        if "distortion" in batch and batch["distortion"].shape != (*lead, 4):
            raise SettingError(f"`distortion` must be (k1, k2, p1, p2), of shape {(*lead, 4)}.")
        length, views = lead[-1] if len(lead) > 1 else 1, math.prod(lead[1:-1])

        def on_host(name: str, *shape: int) -> Floats:
            return np.asarray(batch[name].detach().cpu().double().numpy()).reshape(-1, *shape)

        K = on_host("K", length, 3, 3)
        distortion = (
            on_host("distortion", length, 4)
            if "distortion" in batch
            else np.zeros((len(K), length, 4))
        )
        root = Keys.of(seed)
        draws = self.draw(
            root.child(np.arange(lead[0])), root, views, np.tile(source, (len(K), 1)), K, distortion
        )

        images = {name: batch[name].flatten(0, len(lead) - 1) for name in names}
        if "valid" in batch:
            images["valid"] = batch["valid"].flatten(0, len(lead) - 1).to(device)
        wanted = {*images, "valid", *(["rays"] if self.rays or "rays" in batch else [])}
        out = self.allocate(
            wanted,
            math.prod(lead),
            draws.geometry.size,
            images,
            lambda s, d: torch.empty(s, dtype=d, device=device),
        )
        rows = np.arange(math.prod(lead))
        at_once = len(rows)
        if device.type == "cpu":
            at_once = max(1, CPU_PIXELS_AT_ONCE // math.prod(draws.geometry.size))
        for first in range(0, len(rows), at_once):
            chunk = slice(first, first + at_once)
            self.render(
                {n: image[chunk] for n, image in images.items()},
                source,
                draws[chunk],
                out,
                rows[chunk],
            )

        cameras = camera_labels(
            draws.geometry,
            on_host("world_from_camera", 4, 4) if "world_from_camera" in batch else None,
            on_host("image_from_original", 3, 3) if "image_from_original" in batch else np.eye(3),
        )
        out |= {name: upload(values, device) for name, values in cameras.items()}
        return {**batch, **{name: v.view(*lead, *v.shape[1:]) for name, v in out.items()}}

    def draw(
        self, keys: Keys, batch_key: Keys, views: int, source: Floats, K: Floats, distortion: Floats
    ) -> Draws:
        """`keys` has one for each clip. The arrays, (C, 2) and (C, T, ...), count each view."""
        size = self.size or (int(source[0, 0]), int(source[0, 1]))
        if self.size is None and (resize := self.config.resize):
            size = size_for_aspect(
                resize, between(batch_key.child("aspect").uniform(), resize.aspect).item()
            )
        clip_keys = Keys(keys.values.repeat(views))
        view_keys = clip_keys.child(np.tile(np.arange(views), len(keys.values)))
        # The views of a clip share one world, so they flip together.
        geometry = draw_geometry(
            self.config, size, view_keys, clip_keys, source.astype(float), K, distortion
        )
        colours = self.config.photometric
        if colours is None or not (self.training or colours.in_evaluation):
            return Draws(geometry, [])
        reduction = np.sqrt(geometry.reduction.prod(axis=1))
        return Draws(geometry, draw_steps(colours, view_keys, K.shape[1], reduction))

    def allocate(
        self,
        names: Collection[str],
        count: int,
        size: Size,
        images: Mapping[str, Tensor],
        empty: Allocate,
    ) -> dict[str, Tensor]:
        """Room for `render`'s results."""
        out = {}
        for name in names:
            if name == "rgb" and self.is_idle:  # as decoded: reordering would cost a third more
                out[name] = empty((count, *size, 3), self.rgb_dtype).permute(0, 3, 1, 2)
            elif name == "rgb":
                out[name] = empty((count, 3, *size), self.rgb_dtype)
            elif name == "valid":
                out[name] = empty((count, *size), torch.bool)
            elif name in ("rays", *NORMAL_FIELDS):
                out[name] = empty((count, 3, *size), torch.float32)
            else:
                dtype = torch.float32 if name in DEPTH_FIELDS else images[name].dtype
                out[name] = empty((count, *images[name].shape[1:-2], *size), dtype)
        return out

    def render(
        self,
        images: Mapping[str, Tensor],
        source: Size,
        draws: Draws,
        out: Mapping[str, Tensor],
        targets: Rows,
    ) -> None:
        """Write the (N, [C,] H, W) `images`, augmented, to the rows `targets` of `out`."""
        first = next(iter(out.values()))
        with torch.no_grad(), full_precision(first.device):
            for rows, warp in plan_warps(draws.geometry, source, first.device):
                result = warp({name: take_rows(image, rows) for name, image in images.items()}, out)
                valid = result.pop("valid", warp.valid)
                if "rgb" in result:
                    steps = [step[rows] for step in draws.steps]
                    _write_rgb(
                        result.pop("rgb"), steps, valid, warp.borrows, out["rgb"], targets[rows]
                    )
                if "valid" in out:
                    everywhere = torch.ones((), dtype=torch.bool, device=first.device)
                    result["valid"] = (everywhere if valid is None else valid).expand(
                        len(rows), *draws.geometry.size
                    )
                for name, values in result.items():
                    put_rows(out[name], targets[rows], values)


def camera_labels(
    geometry: Geometry, world_from_camera: Floats | None, source_from_original: Floats
) -> dict[str, Floats]:
    labels = {
        "K": geometry.K,
        "distortion": geometry.distortion,
        "image_from_original": geometry.image_from_source @ source_from_original,
    }
    if world_from_camera is not None:
        labels["world_from_camera"] = geometry.mirror_poses(world_from_camera)
    return labels


def full_precision(device: torch.device) -> AbstractContextManager[Any]:
    if torch.amp.autocast_mode.is_autocast_available(device.type):
        return torch.autocast(device.type, enabled=False)
    return nullcontext()


def _write_rgb(
    rgb: Tensor, steps: list[Step], valid: Tensor | None, borrowed: bool, out: Tensor, rows: Rows
) -> None:
    if steps or valid is not None:
        # Steps overwrite their input, which must not be the caller's own tensor.
        rgb = run_steps(to_unit_float(rgb, copy=borrowed), steps)
        if valid is not None:
            rgb = rgb.mul_(valid[:, None])
    if (rgb.dtype, out.dtype) == (torch.uint8, torch.float32) and (run := as_slice(rows)):
        out[run].copy_(rgb).div_(255)  # no full-size float in between
    elif rgb.dtype == out.dtype:
        put_rows(out, rows, rgb)
    else:
        unit = rgb / 255 if rgb.dtype == torch.uint8 else rgb
        put_rows(out, rows, (unit * 255).round_() if out.dtype == torch.uint8 else unit)
