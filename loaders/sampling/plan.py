"""A mix of datasets with its settings and seed: all that decides what each epoch holds."""

from collections.abc import Iterator, Mapping
from typing import Any

from loaders.sampling.clips import DatasetClips
from loaders.sampling.contents import Names, parse_contents
from loaders.sampling.epoch import Epoch
from loaders.sampling.order import EpochLayout, Order
from loaders.sampling.sampler import Sampler
from loaders.sampling.settings import Mix, parse_clip_settings, parse_mix
from loaders.sampling.shapes import Shape
from loaders.sampling.where import Where
from shardify.codecs import CODECS
from shardify.codecs.stream import StreamCodec
from shardify.common.errors import SettingError
from shardify.common.keyed import Keys
from shardify.common.settings import whole_number
from shardify.format import Dataset, StoredScene

HUB_SHUFFLE_WINDOW = 256


class Plan:
    def __init__(
        self,
        data: Mix,
        seed: int,
        fields: Names,
        *,
        optional_fields: Names | None = None,
        prefer: Mapping[str, Names] | None = None,
        normalise: bool = False,
        where: Where | None = None,
        **shared: Any,
    ) -> None:
        """`shared` are `parse_clip_settings`' arguments, which a mix may override."""
        mix = parse_mix(data)
        self.seed = whole_number("seed", seed, 0)
        self.datasets = [Dataset(location) for location in mix]
        stored = [field for dataset in self.datasets for field in dataset.manifest.fields]
        shared["contents"] = parse_contents(stored, fields, optional_fields, prefer, normalise)
        self.settings = parse_clip_settings(**shared)
        """Those that all datasets share are the same in each of the `mix`."""
        self.weights = [weight for weight, _ in mix.values()]
        wheres = [own.pop("where", where) for _, own in mix.values()]
        settings = [parse_clip_settings(**shared | own) for _, own in mix.values()]
        self.mix = [
            DatasetClips(*each) for each in zip(self.datasets, settings, wheres, strict=True)
        ]
        longest = max(scene.info.frames for scene in self.scenes())
        if self.settings.clip_length > longest:
            raise SettingError(
                f"clip_length goes up to {self.settings.clip_length}, and the longest scene has "
                f"{longest} frames. Lower it."
            )
        self.clip_count = sum(map(len, self.mix))
        self.sizes = {size for scene in self.scenes() for size in scene.info.extreme_sizes}
        groups = {id(scene.group): scene.group for scene in self.scenes()}.values()
        codecs = {column.codec for group in groups for column in group.columns}
        self.has_video = any(issubclass(CODECS.find(name), StreamCodec) for name in codecs)

    def scenes(self) -> Iterator[StoredScene]:
        """All that take part."""
        return (view for sampler in self._samplers() for view in sampler.footage.views)

    def _samplers(self) -> Iterator[Sampler]:
        return (sampler for clips in self.mix for sampler in clips.samplers)

    def largest(self, shapes: list[Shape]) -> Shape:
        """The step that takes the most memory."""
        shape = max(shapes, key=lambda shape: shape.frames)
        if self.settings.whole_scenes:
            return shape._replace(length=max(sampler.variety for sampler in self._samplers()))
        return shape

    @property
    def default_shuffle_window(self) -> int:
        return HUB_SHUFFLE_WINDOW * any(dataset.store.is_hub for dataset in self.datasets)

    def runs(self, world_size: int) -> int:
        """Video is cheap only frame after frame, so in order each rank gets a run of it."""
        return world_size if self.has_video and not self.settings.shuffle else 0

    def check_one_size(self, clips_at_once: int) -> None:
        """For batches that nothing resizes."""
        if len(self.sizes) == 1:
            return
        mixed = (
            len({size for view in sampler.footage.views for size in view.info.extreme_sizes}) > 1
            for sampler in self._samplers()
            if len(sampler.footage.views) * sampler.longest > 1 or self.settings.whole_scenes
        )
        if clips_at_once > 1 or any(mixed):
            raise SettingError(
                f"The frames come in several sizes, such as {sorted(self.sizes)[:4]}, and a "
                "step needs one. Pass ClipLoader size=(H, W), or an augment that resizes."
            )

    def key(self, epoch: int) -> Keys:
        return Keys.of(self.seed).child(epoch if self.settings.shuffle else "in order")

    def order(self, epoch: int, layout: EpochLayout) -> Order:
        return Order(self.mix, self.weights, layout, self.key(epoch))

    def epoch(self, number: int, layout: EpochLayout) -> Epoch:
        return Epoch(self.order(number, layout), self.key(number))

    def identity(self) -> dict[str, Any]:
        """What a saved state must agree with.

        The keys never change: `torch.distributed.checkpoint` fails on one that a checkpoint lacks.
        """
        settings = [clips.settings.identity() for clips in self.mix]
        identity = {
            "data": "+".join(dataset.manifest.checksum[:16] for dataset in self.datasets),
            "weights": str([round(weight / sum(self.weights), 9) for weight in self.weights]),
            "clips": "+".join(clips.fingerprint for clips in self.mix),
            "seed": self.seed,
        }
        for name in settings[0]:
            values = [repr(own[name]) for own in settings]
            identity[name] = "+".join(values) if len(set(values)) > 1 else values[0]
        return identity
