"""Each stage maps an iterable of webdataset samples to another."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache, partial
from typing import Any, BinaryIO, cast

import numpy as np
import torch
import webdataset

from loaders.augment.augmenter import IMAGE_FIELDS
from loaders.augment.rows import upload
from loaders.batch import Batch
from loaders.buffers import BufferPool
from loaders.decode import decode_into, decoded_layout
from loaders.labels import gather_cameras
from loaders.settings import one_of, whole_number
from shardify.common.errors import DamagedDataError, SettingError
from shardify.common.settings import parse_names
from shardify.format import Dataset
from shardify.format.dataset import naming_sample
from shardify.format.fields import MEMBERS_OF_FIELD, split_key
from shardify.storage import Location, Store, open_store

Sample = dict[str, Any]
Stage = Callable[[Iterable[Any]], Iterator[Any]]

SCHEME = "shardify"
_buffers = BufferPool(2**28)


def shard_urls(
    dataset: Location, split: str | None = "train", fields: Sequence[str] = ()
) -> list[str]:
    """The shards of a split that hold all of `fields`, for `wds.SimpleShardList` and its like.

    Local ones are paths. Remote ones start with `shardify:`, which importing this module teaches
    webdataset to open, with retries and with no token on any command line.
    """
    opened, fields = Dataset(dataset), image_fields(fields)
    store = opened.store
    groups = [
        g for g in opened.groups_in(split) if any(set(fields) <= set(s.fields) for s in g.scenes)
    ]
    if not groups:
        raise SettingError(
            f"{store.url}: no shard of split={split!r} has {list(fields)}. Ask for fewer."
        )
    paths = [shard.path for group in groups for shard in group.shards]
    return [
        f"{SCHEME}:{store.url}//{path}" if store.remote else store.locate(path) for path in paths
    ]


@cache
def _store(url: str) -> Store:
    return open_store(url)


def _open_shard(url: str, *_: Any, **__: Any) -> BinaryIO:
    root, path = url.removeprefix(f"{SCHEME}:").rsplit("//", 1)
    return _store(root).open(path)


webdataset.gopen_schemes[SCHEME] = _open_shard


def clips(length: int, stride: int = 1, hop: int | None = None) -> Stage:
    """Windows of frames, as lists of samples. None crosses a scene or a gap in the stream."""
    length, stride = whole_number("length", length), whole_number("stride", stride)
    return partial(
        _clips, length, stride, length * stride if hop is None else whole_number("hop", hop)
    )


def _clips(length: int, stride: int, hop: int, samples: Iterable[Sample]) -> Iterator[list[Sample]]:
    span = (length - 1) * stride + 1
    recent: deque[Sample] = deque(maxlen=span)
    expected, run = None, 0
    for sample in samples:
        scene, frame = split_key(sample["__key__"])
        run = run + 1 if (scene, frame) == expected else 1
        expected = scene, frame + 1
        recent.append(sample)
        if run >= span and (run - span) % hop == 0:
            yield list(recent)[::stride]


def decode(dataset: Location | Dataset, fields: Sequence[str] = ("rgb",)) -> Stage:
    """Check and decode samples, or clips of them, into arrays in the loader's convention.

    The cameras come from the dataset's index. Put this after the shuffle: bytes are smaller.
    """
    opened = dataset if isinstance(dataset, Dataset) else Dataset(dataset)
    return partial(_decode_all, opened, image_fields(fields))


def image_fields(fields: Sequence[str]) -> list[str]:
    return [one_of("fields", name, *IMAGE_FIELDS) for name in parse_names(fields)]


def _decode_all(dataset: Dataset, fields: list[str], items: Iterable[Any]) -> Iterator[Any]:
    for item in items:
        if isinstance(item, dict):
            yield _decode(dataset, fields, item)
        else:
            yield [_decode(dataset, fields, sample) for sample in item]


def _decode(dataset: Dataset, fields: list[str], sample: Sample) -> Sample:
    key = sample["__key__"]
    name, frame = split_key(key)
    scene = dataset.scenes_by_name.get(name)
    if scene is None or frame >= scene.info.frames:
        raise SettingError(
            f"{dataset.store.url} has no sample {key}. Give `decode` the shards' dataset."
        )
    cameras = gather_cameras([(dataset, scene, [frame])])
    decoded: Sample = {"__key__": key, "scene": name, "frame": frame}
    decoded |= {label: values[0, 0] for label, values in cameras.items()}
    for field in fields:
        if field not in scene.info.fields:
            raise SettingError(f"{key} has no {field}. Pass the same `fields` to shard_urls.")
        member = MEMBERS_OF_FIELD[field][0]
        span = dataset.span(scene, frame, member)
        with naming_sample(key):
            if (data := sample.get(dataset.stored_name(member))) is None:
                raise DamagedDataError(
                    f"{dataset.store.locate(span.path)} ends before its {member}."
                )
            dataset.check(span, data)
            decoded[field] = _buffers.tensor(*decoded_layout(field, scene.info.size)).numpy()
            decode_into(
                decoded[field], field, data, dataset.manifest.conventions, packed=dataset.packed
            )
    return decoded


def collate(items: Sequence[Sample | Sequence[Sample]]) -> Batch:
    """Decoded clips, or frames, as a batch on the CPU with uint8 `rgb`, ready for an Augmenter."""
    clips = [[item] if isinstance(item, dict) else item for item in items]
    frames = [frame for clip in clips for frame in clip]
    batch: dict[str, Any] = {"scene": [clip[0]["scene"] for clip in clips]}
    for key in frames[0].keys() - {"__key__", "scene"}:
        values = [frame[key] for frame in frames]
        if key not in IMAGE_FIELDS:
            tensor = upload(np.array(values), torch.device("cpu"))
        else:
            if len({value.shape for value in values}) > 1:
                raise SettingError(
                    f"{set(batch['scene'])} differ in size. Use batches of 1, or ClipLoader."
                )
            tensor = _batch_memory(
                (len(values), *values[0].shape), torch.from_numpy(values[0]).dtype
            )
            np.stack(values, out=tensor.numpy())
            tensor = tensor.permute(0, 3, 1, 2) if tensor.ndim == 4 else tensor
        batch[key] = tensor.unflatten(0, (len(clips), -1))
    batch["padding"] = torch.zeros(len(clips), dtype=torch.bool)
    batch["dataset"] = torch.zeros(len(clips), dtype=torch.int64)
    if shapes := [batch[key].shape for key in IMAGE_FIELDS if key in batch]:
        # A view of one value, so that nothing more travels between processes.
        batch["valid"] = torch.ones((), dtype=torch.bool).expand(*shapes[0][:2], *shapes[0][-2:])
    return cast(Batch, batch)


def _batch_memory(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    if torch.utils.data.get_worker_info() is None:
        return _buffers.tensor(shape, dtype)
    # As torch's own collation does: straight into shared memory, which spares a copy.
    size = dtype.itemsize * int(np.prod(shape))
    storage = torch.UntypedStorage._new_shared(size)
    return torch.empty(0, dtype=dtype).set_(storage).view(shape)
