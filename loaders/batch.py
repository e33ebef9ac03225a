"""What a loader yields."""

from typing import Any, NotRequired, TypedDict

from torch import Tensor

CAMERA_KEYS = (
    "K",
    "distortion",
    "world_from_camera",
    "focal_length_mm",
    "focus_distance_m",
    "lens_to_object_m",
)


class Batch(TypedDict):
    """Tensors on the loader's device. With `views`, a V axis follows B in all but the last two.

    Camera axes are x right, y down, z forward; pixel centres lie at half-integers; lengths are in
    metres. A camera value that the source lacks is NaN.
    """

    rgb: NotRequired[Tensor]  # B T 3 H W
    depth: NotRequired[Tensor]  # B T H W
    depth_sharp: NotRequired[Tensor]
    normal: NotRequired[Tensor]  # B T 3 H W
    normal_sharp: NotRequired[Tensor]
    rays: NotRequired[Tensor]  # B T 3 H W
    instance: NotRequired[Tensor]  # B T H W
    valid: Tensor  # B T H W

    tracks: NotRequired[Tensor]  # B T 3 H W
    tracks_valid: NotRequired[Tensor]  # B H W
    tracks_visible: NotRequired[Tensor]  # B T H W
    bindings: NotRequired[Tensor]  # B T L H W; these four are for `query_tracks`
    mesh_vertices: NotRequired[Tensor]  # B T M 3
    mesh_faces: NotRequired[Tensor]  # B F 3
    mesh_origin: NotRequired[Tensor]  # B 3

    K: Tensor  # B T 3 3
    distortion: Tensor  # B T 4
    world_from_camera: Tensor  # B T 4 4
    focal_length_mm: Tensor  # B T
    focus_distance_m: Tensor  # B T
    lens_to_object_m: Tensor  # B T
    image_from_original: Tensor  # B T 3 3

    scene: list[Any]  # B strings
    caption: NotRequired[list[Any]]  # B strings
    frame: Tensor  # B T
    padding: Tensor  # B
    dataset: Tensor  # B
