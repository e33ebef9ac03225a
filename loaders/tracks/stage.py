"""The tracks' part in making a batch."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from loaders.augment.augmenter import Allocate, full_precision
from loaders.augment.geometry import MIRROR, Geometry
from loaders.augment.rows import group_rows, put_rows, take_rows, upload
from loaders.augment.warp import plan_warps
from loaders.fetch import Fetcher
from loaders.labels import Window
from loaders.settings import ClipSettings
from loaders.tracks.query import decode_tracks, visible_in
from loaders.tracks.surface import Surface, make_surface
from loaders.tracks.views import View
from shardify.format.arrays import Array, decode_array
from shardify.format.dataset import naming_sample
from shardify.format.index import Span
from shardify.format.png import decode_grey_png


class TrackStage:
    def __init__(self, settings: ClipSettings, windows: Sequence[Window], fetcher: Fetcher) -> None:
        """Starts reading the bindings."""
        self._settings, self._windows, self._fetcher = settings, windows, fetcher
        every_frame = "bindings" in settings.fields
        self._times = list(range(settings.clip_length)) if every_frame else [settings.track_query]
        self._reads = [
            fetcher.start(
                (dataset, dataset.span(scene, frame, member))
                for time, frame in enumerate(frames)
                for member in (
                    "placement.npy",
                    *("static.png", "binding.npy") * (time in self._times),
                )
            )
            for dataset, scene, frames in windows
        ]
        self._surfaces: dict[int, Surface] = {}

    def load(self, window: int) -> None:
        dataset, scene, frames = self._windows[window]

        def member(frame: int, name: str) -> Array:
            span = dataset.span(scene, frame, name)
            with naming_sample(scene.key(frame)):
                data = self._reads[window][dataset, span].take(span)
                return (
                    decode_grey_png(data)
                    if name.endswith(".png")
                    else decode_array(data, packed=dataset.packed)
                )

        def fetch(spans: list[Span]) -> list[memoryview]:
            reads = self._fetcher.start((dataset, span) for span in spans)
            with naming_sample(scene.key(frames[0])):
                data = {span: read.take(span) for (_, span), read in reads.items()}
            return [data[span] for span in spans]

        parts = dataset.index(scene.group).notes[scene.info.name].parts
        self._surfaces[window] = make_surface(
            [dataset.meshes[part.mesh] if part.mesh else None for part in parts],
            [member(frames[time], "static.png") for time in self._times],
            [member(frames[time], "binding.npy") for time in self._times],
            np.stack([member(frame, "placement.npy") for frame in frames]),
            fetch,
        )

    def finish(
        self, batch: Mapping[str, Tensor], geometry: Geometry, empty: Allocate
    ) -> dict[str, Tensor]:
        """`batch` is (N, T, ...), as augmented by `geometry`; so is the result."""
        settings, device = self._settings, batch["K"].device
        surfaces = [self._surfaces[window] for window in range(len(self._windows))]
        mirror = np.where(geometry.flipped[:: settings.clip_length, None], MIRROR[:3], 1).astype(
            np.float32
        )
        with torch.no_grad(), full_precision(device):
            mesh = {
                "bindings": self._warp_layers(surfaces, geometry, device),
                "mesh_vertices": upload(
                    _padded([s.vertices for s in surfaces], 1) * mirror[:, None, None], device
                ),
                "mesh_faces": upload(_padded([s.faces for s in surfaces], 0), device),
                "mesh_origin": upload(np.stack([s.origin for s in surfaces]) * mirror, device),
            }
            out = dict(mesh) if "bindings" in settings.fields else {}
            if "tracks" in settings.fields:
                distorted = bool(geometry.distortion.any())
                layers = mesh["bindings"][:, self._times.index(settings.track_query)]
                tracks, valid = decode_tracks(
                    {**batch, **mesh},
                    layers,
                    settings.track_query,
                    distorted=distorted,
                    empty=empty,
                )
                visible = empty((*tracks.shape[:2], tracks.shape[3]), torch.bool)
                for time in range(settings.clip_length):
                    seen = visible_in(View(batch, time), tracks[:, time], distorted=distorted)
                    torch.logical_and(seen, valid, out=visible[:, time])
                found = {"tracks": tracks, "tracks_valid": valid, "tracks_visible": visible}
                out |= {name: tensor.unflatten(-1, geometry.size) for name, tensor in found.items()}
        return out

    def _warp_layers(
        self, surfaces: list[Surface], geometry: Geometry, device: torch.device
    ) -> Tensor:
        depth = max(2, *(surface.layers.shape[1] for surface in surfaces))
        shape = (len(surfaces) * len(self._times), depth, *geometry.size)
        warped = torch.empty(shape, dtype=torch.int32, device=device)
        for size, own in group_rows(np.array([s.layers.shape[2:] for s in surfaces])).items():
            layers = upload(_padded([surfaces[n].layers for n in own], 1, depth), device).flatten(
                0, 1
            )
            frames = (own[:, None] * self._settings.clip_length + self._times).reshape(-1)
            targets = (own[:, None] * len(self._times) + np.arange(len(self._times))).reshape(-1)
            for rows, warp in plan_warps(geometry[frames], (size[0], size[1]), device):
                put_rows(
                    warped, targets[rows], warp({"layers": take_rows(layers, rows)}, ())["layers"]
                )
        return warped.view(len(surfaces), -1, *shape[1:])


def _padded(arrays: Sequence[Array], axis: int, least: int = 1) -> Array:
    """Stacked, with zeros to make them equally long on `axis`."""
    shape = list(arrays[0].shape)
    shape[axis] = max(least, *(array.shape[axis] for array in arrays))
    stacked = np.zeros((len(arrays), *shape), arrays[0].dtype)
    for room, array in zip(stacked, arrays, strict=True):
        room[tuple(map(slice, array.shape))] = array
    return stacked
