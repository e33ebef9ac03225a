"""A row for each frame of a dataset, from the indexes alone."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np

from shardify.common.arrays import Array, Ints
from shardify.format.cameras import CAMERA_KEYS, image_from_original, read_cameras
from shardify.format.dataset import Dataset, StoredScene
from shardify.format.index import Index
from shardify.format.schema import Schema, presence_key


class Table(Mapping[str, Array]):
    """Each column is made when first asked for, since all of them take 500 bytes a frame."""

    def __init__(self, dataset: Dataset) -> None:
        self._dataset, self._scenes = dataset, dataset.scenes
        self._lengths = [scene.info.frames for scene in self._scenes]
        self._made: dict[str, Array] = {}
        self._makers: dict[str, Callable[[], Array]] = {
            "scene": partial(self._by_scene, [scene.info.name for scene in self._scenes]),
            "frame": lambda: np.concatenate([np.arange(length) for length in self._lengths]),
            "split": partial(self._by_scene, [scene.group.split for scene in self._scenes]),
            **{key: partial(self._camera, key) for key in CAMERA_KEYS},
            "image_from_original": lambda: np.concatenate(list(map(self._scalings, self._scenes))),
        }
        schema, held = Schema(dataset.manifest.groups), {s.info.fields for s in self._scenes}
        for name in schema.value_fields:
            self._makers[name] = partial(self._values, schema, name)
            if schema.columns[name].gaps or any(name not in fields for fields in held):
                self._makers[presence_key(name)] = partial(self._presence, name)

    def __getitem__(self, name: str) -> Array:
        if name not in self._made:
            self._made[name] = self._makers[name]()
        return self._made[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._makers)

    def __len__(self) -> int:
        return len(self._makers)

    @property
    def rows(self) -> int:
        return sum(self._lengths)

    def whole(self) -> dict[str, Array]:
        self._made |= read_cameras(self._rows_of)  # together, they cost what one does
        return dict(self)

    @cached_property
    def _rows_of(self) -> list[tuple[Index, Ints]]:
        indexes = self._dataset.indexes(self._dataset.manifest.groups)
        return [(index, np.arange(len(index.shard))) for index in indexes]

    def _by_scene(self, values: Sequence[Any]) -> Array:
        return np.repeat(np.array(values, object), self._lengths)

    def _camera(self, key: str) -> Array:
        return np.concatenate([read_cameras([group])[key] for group in self._rows_of])

    def _scalings(self, scene: StoredScene) -> Array:
        count = scene.info.frames
        distinct = self._dataset.sizes(scene, range(count if scene.info.smallest_size else 1))
        return image_from_original(distinct).repeat(count // len(distinct), axis=0)

    def _values(self, schema: Schema, name: str) -> Array:
        return schema.read_values(name, self._rows_of)

    def _presence(self, name: str) -> Array:
        return np.concatenate([index.has(name, rows) for index, rows in self._rows_of])
