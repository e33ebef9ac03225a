"""The tracks' part in making a batch."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from loaders.augment.augmenter import Allocate, full_precision
from loaders.augment.geometry import MIRROR, Geometry
from loaders.augment.rows import group_rows, put_rows, take_rows
from loaders.augment.warp import plan_warps
from loaders.fetch import Fetcher
from loaders.labels import Window
from loaders.settings import ClipSettings
from loaders.tracks.query import decode_tracks, visible_in
from loaders.tracks.surface import Surface, make_surface
from loaders.tracks.views import View
from loaders.transfer import Tensors
from shardify.common.arrays import Array
from shardify.format.arrays import decode_array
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
        sizes = np.array([scene.info.size for _, scene, _ in windows])
        self._by_size = list(group_rows(sizes).values())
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

    def stage(self, geometry: Geometry, staging: Allocate) -> Tensors:
        """What is to go to the device: the meshes, then the layers of each source size."""
        surfaces = [self._surfaces.pop(window) for window in range(len(self._windows))]
        flipped = geometry.flipped[:: self._settings.clip_length, None]
        mirrors = list(
            zip(surfaces, np.where(flipped, MIRROR[:3], 1).astype(np.float32), strict=True)
        )
        mesh = {
            "mesh_vertices": _padded([s.vertices * mirror for s, mirror in mirrors], 1, staging),
            "mesh_faces": _padded([s.faces for s in surfaces], 0, staging),
            "mesh_origin": _padded([s.origin * mirror for s, mirror in mirrors], 0, staging),
        }
        depth = max(2, *(surface.layers.shape[1] for surface in surfaces))
        layers = [
            _padded([surfaces[n].layers for n in own], 1, staging, depth) for own in self._by_size
        ]
        return [mesh, *({"layers": stack} for stack in layers)]

    def finish(
        self, batch: Mapping[str, Tensor], staged: Tensors, geometry: Geometry, empty: Allocate
    ) -> dict[str, Tensor]:
        """`batch` is (N, T, ...), as augmented by `geometry`; so is the result."""
        settings = self._settings
        with torch.no_grad(), full_precision(batch["K"].device):
            bindings = self._warp_layers([part["layers"] for part in staged[1:]], geometry)
            mesh = staged[0] | {"bindings": bindings}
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

    def _warp_layers(self, stacks: list[Tensor], geometry: Geometry) -> Tensor:
        count, times = len(self._windows), len(self._times)
        warped = stacks[0].new_empty((count * times, stacks[0].shape[2], *geometry.size))
        for stack, own in zip(stacks, self._by_size, strict=True):
            layers, size = stack.flatten(0, 1), (stack.shape[3], stack.shape[4])
            frames = (own[:, None] * self._settings.clip_length + self._times).reshape(-1)
            targets = (own[:, None] * times + np.arange(times)).reshape(-1)
            for rows, warp in plan_warps(geometry[frames], size, stack.device):
                put_rows(
                    warped, targets[rows], warp({"layers": take_rows(layers, rows)}, ())["layers"]
                )
        return warped.view(count, times, *warped.shape[1:])


def _padded(arrays: Sequence[Array], axis: int, staging: Allocate, least: int = 1) -> Tensor:
    """Stacked, with zeros to make them equally long on `axis`."""
    shape = list(arrays[0].shape)
    shape[axis] = max(least, *(array.shape[axis] for array in arrays))
    stacked = staging((len(arrays), *shape), torch.from_numpy(arrays[0]).dtype).zero_()
    for room, array in zip(stacked.numpy(), arrays, strict=True):
        room[tuple(map(slice, array.shape))] = array
    return stacked
