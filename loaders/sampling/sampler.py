"""What every way of choosing clips must do. Each is one module here, and is found by itself."""

import zlib
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar, NamedTuple

import numpy as np

from loaders.sampling.scenes import Views, choose_sequences
from loaders.sampling.settings import ClipSettings
from shardify.common.arrays import Ints
from shardify.common.keyed import Keys
from shardify.common.registry import Registry
from shardify.format import Dataset, StoredScene


class Choice(NamedTuple):
    """One clip: the same frames of each of its views."""

    views: Sequence[StoredScene]
    frames: Sequence[int]


class Sampler(ABC):
    """Numbers one dataset's clips from 0. It is pure, and their count never changes."""

    name: ClassVar[str]
    """For `sampling=`."""

    def __init__(self, dataset: Dataset, settings: ClipSettings) -> None:
        self.dataset, self.settings = dataset, settings
        self.sequences: list[Views] = choose_sequences(dataset, settings)
        """Those that have the split, the name and the fields. A subclass may leave out more."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def locate(self, clips: Ints, cycle_keys: Keys, clip_keys: Keys) -> list[Choice]:
        """Each clip has a key of its own, and that of its cycle through the dataset."""

    @property
    def fingerprint(self) -> str:
        """A saved state resumes only with the same one."""
        names = [[view.info.name for view in views] for views in self.sequences]
        return f"{len(self)} by {self.name} ({zlib.crc32(repr(names).encode()):08x})"

    @property
    def overlap(self) -> int:
        """Unshuffled, how many of the clips before a clip may share frames with it."""
        return 0

    def first_rows(self, cycle_key: Keys) -> Ints:
        """For each clip, a frame near it as a row of the whole dataset. For `shuffle_window`."""
        clips = np.arange(len(self))
        choices = self.locate(clips, cycle_key[0 * clips], cycle_key.child(clips))
        return np.array([self.dataset.row(views[0], frames[0]) for views, frames in choices])

    def choose_views(self, views: Views, key: Keys) -> Views:
        """Shuffled, a random choice; else the first."""
        if self.settings.shuffle and len(views) > 1:
            tickets = key.child("views").uniform(len(views))[:, 0]
            views = [views[number] for number in tickets.argsort()]
        return views[: self.settings.views]


SAMPLERS: Registry[Sampler] = Registry(Sampler, __package__, "sampling")
