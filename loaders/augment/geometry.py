"""Each frame's one mapping from output pixels to source pixels, and the camera that results.

All on the host, in float64. A box is (left, top, width, height) in the source.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from loaders.augment.cameras import Lenses, reach_of
from shardify.common.arrays import Flags, Floats, Size
from shardify.format.cameras import Cameras, lens_keys

MIRROR = np.array([-1.0, 1, 1, 1])


@dataclass(frozen=True, eq=False)
class Geometry:
    """One row for each frame."""

    size: Size
    box: Floats
    flipped: Flags
    new_lens: Flags
    """Whether the output's lens, or its lack of one, differs from the source's."""
    K: Floats
    lenses: Lenses
    undone: Lenses
    """The source's lens where there is a new one, and elsewhere none. It is mirrored alike."""
    image_from_source: Floats
    following: "Geometry | None" = None
    """That of each frame's successor in its scene, if a field needs it."""

    def __getitem__(self, rows: Any) -> "Geometry":
        return Geometry(
            self.size,
            self.box[rows],
            self.flipped[rows],
            self.new_lens[rows],
            self.K[rows],
            self.lenses[rows],
            self.undone[rows],
            self.image_from_source[rows],
            self.following and self.following[rows],
        )

    @property
    def reduction(self) -> Floats:
        """Source pixels per output pixel, along (x, y)."""
        return self.box[:, 2:] / self.size[::-1]

    @property
    def reach(self) -> Floats:
        """The normalised radius of the output's farthest corner."""
        return reach_of(np.array([0.0, 0, *self.size[::-1]]), self.K)

    def applied_to(self, cameras: Cameras) -> Cameras:
        """The source's cameras, as those of the output."""
        changed = cameras | lens_keys(self.lenses.model, self.lenses.parameters)
        changed["K"] = self.K
        changed["image_from_original"] = self.image_from_source @ cameras["image_from_original"]
        if (poses := cameras.get("world_from_camera")) is not None:
            # A flipped picture shows the world with x negated, which keeps rotations proper.
            mirrored = poses * MIRROR * MIRROR[:, None]
            changed["world_from_camera"] = np.where(self.flipped[:, None, None], mirrored, poses)
        return changed


def make_geometry(
    size: Size,
    box: Floats,
    flipped: Flags,
    new_lens: Flags,
    K: Floats,
    lenses: Lenses,
    undone: Lenses,
    following: Geometry | None = None,
) -> Geometry:
    """`K` is the source's, and the lenses those of the unflipped picture."""
    scale = np.array(size[::-1]) / box[:, 2:]
    shift = -box[:, :2] * scale
    sign = np.where(flipped, -1.0, 1.0)
    affine = np.zeros((len(box), 3, 3))
    affine[:, 0, 0], affine[:, 1, 1], affine[:, 2, 2] = sign * scale[:, 0], scale[:, 1], 1
    affine[:, 0, 2] = np.where(flipped, size[1] - shift[:, 0], shift[:, 0])
    affine[:, 1, 2] = shift[:, 1]
    K = affine @ K
    K[:, 0, 0] *= sign
    lenses, undone = lenses.mirrored(flipped), undone.mirrored(flipped)
    return Geometry(size, box, flipped, new_lens, K, lenses, undone, affine, following)


def crop_box(source: Floats, size: Size, cut: Floats, stretch: Flags) -> Floats:
    """Cut `cut` (x, y) pixels off the start (if negative) or the end, then crop to `size`'s shape.

    `source` is (H, W), and all have the same leading axes.
    """
    extent = source[..., ::-1] - np.abs(cut)
    excess = np.rint(extent - extent[..., ::-1] * size[::-1] / size).clip(0, extent - 1)
    excess = np.where(stretch[..., None], 0, excess)
    return np.concatenate([np.maximum(-cut, 0) + excess // 2, extent - excess], axis=-1)
