"""The cameras that a draw starts from, for C shots of T frames."""

from dataclasses import dataclass

import numpy as np

from shardify.common.arrays import Flags, Floats, Ints
from shardify.format.cameras import Cameras


def _is_pinhole(cameras: Cameras) -> Flags:
    """An image whose lens is unknown, or not none, gets no second lens."""
    no_lens = (cameras["lens_model"] == 0) & (cameras["lens_parameters"] == 0).all(axis=-1)
    return np.asarray(no_lens & ~np.isnan(cameras["K"][:, 0, 0]))


@dataclass(frozen=True, eq=False)
class NextCameras:
    """Of the frame that follows each frame in its scene, which is where flow points."""

    K: Floats
    is_pinhole: Flags
    in_clip: Flags
    """Whether it is the clip's next frame too."""

    @classmethod
    def of(cls, cameras: Cameras, frames: Ints) -> "NextCameras":
        """`frames` are the (C, T) numbers of the frames before them."""
        in_clip = np.diff(frames, append=frames[:, -1:]) == 1
        shape = frames.shape
        return cls(cameras["K"].reshape(*shape, 3, 3), _is_pinhole(cameras).reshape(shape), in_clip)


@dataclass(frozen=True, eq=False)
class SourceCameras:
    sizes: Floats
    """(C, 2): H and W."""
    K: Floats
    lens_model: Ints
    lens_parameters: Floats
    is_pinhole: Flags
    scale: Floats
    """How much smaller than the release's the pictures are: 0.5 for half the width and height."""
    following: NextCameras | None

    @classmethod
    def of(cls, cameras: Cameras, sizes: Ints, following: NextCameras | None) -> "SourceCameras":
        shape = len(sizes), len(cameras["K"]) // len(sizes)
        shrinking = cameras["image_from_original"]
        return cls(
            sizes.astype(float),
            cameras["K"].reshape(*shape, 3, 3),
            cameras["lens_model"].reshape(shape),
            cameras["lens_parameters"].reshape(*shape, -1),
            _is_pinhole(cameras).reshape(shape),
            np.sqrt(np.abs(shrinking[:, 0, 0] * shrinking[:, 1, 1])).reshape(shape),
            following,
        )
