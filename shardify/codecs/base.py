"""What every codec must do. Faults in the data raise ValueError, and nothing is unpickled."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import ClassVar

from shardify.common.arrays import Array
from shardify.common.registry import Registry
from shardify.kinds import Kind


class Codec(ABC):
    """Stores a run of consecutive frames of one scene as one member. Threads share an instance."""

    name: ClassVar[str]
    """In the manifest, and for `--arrays`."""
    suffix: ClassVar[str]
    run_length: ClassVar[int] = 1
    """The most frames in a member."""
    for_arrays: ClassVar[bool] = True
    """Whether `--arrays` may choose it."""

    def __init__(self, kind: Kind) -> None:
        self.kind = kind

    @classmethod
    def takes(cls, kind: Kind) -> bool:
        """If `--arrays` chooses it, the kinds that it does not take are compressed losslessly."""
        return True

    @abstractmethod
    def encode(self, frames: Sequence[Array]) -> bytes: ...

    @abstractmethod
    def decode(self, data: memoryview, wanted: Mapping[int, Array | None]) -> Iterable[Array]:
        """The frames at the `wanted` places of the run, which come in rising order.

        With each comes the array that it is bound for. To spare a copy, fill that and return it.
        """


class FrameCodec(Codec):
    """A codec with one member for each frame."""

    @abstractmethod
    def encode_frame(self, array: Array) -> bytes: ...

    @abstractmethod
    def decode_frame(self, data: memoryview, room: Array | None) -> Array: ...

    def encode(self, frames: Sequence[Array]) -> bytes:
        return self.encode_frame(frames[0])

    def decode(self, data: memoryview, wanted: Mapping[int, Array | None]) -> Iterable[Array]:
        return [self.decode_frame(data, wanted[0])]


CODECS: Registry[Codec] = Registry(Codec, __package__, "codec")
