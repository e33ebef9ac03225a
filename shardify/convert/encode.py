"""One frame to the bytes of its members, after checking that its parts agree."""

from dataclasses import dataclass

import numpy as np

from shardify.common.arrays import Array
from shardify.convert.rescale import reduced_size, resize_arrays, resize_rgb
from shardify.format.arrays import decode_record, encode_array, encode_record
from shardify.format.fields import DEPTH_FIELDS, NORMAL_FIELDS, check_frame_size, members_of
from shardify.format.index import CAMERA_SHAPES, checksum
from shardify.format.manifest import Encoding
from shardify.format.png import check_png, decode_png, encode_png
from shardify.sources import Camera, Frame, Source
from shardify.sources.base import LazyFrame, reading, scale_intrinsics

ROTATION_TOLERANCE = 1e-3


@dataclass(frozen=True, eq=False)
class Sample:
    members: list[bytes]
    checksums: list[int]
    camera: dict[str, Array]
    size: tuple[int, int]
    original_size: tuple[int, int]


@dataclass(frozen=True, eq=False)
class Encoder:
    source: Source
    fields: tuple[str, ...]
    encoding: Encoding

    @property
    def members(self) -> list[str]:
        return members_of(self.fields, packed=self.encoding.arrays == "zstd")

    def __call__(self, lazy: LazyFrame, number: int) -> Sample:
        frame = lazy() if callable(lazy) else lazy
        with reading(frame.origin or f"frame {number}"):
            return self._encode(frame)

    def _encode(self, frame: Frame) -> Sample:
        original = _picture_size(frame)
        camera = _camera_values(frame.camera)
        extra = [member.split(".") for member in members_of(self.fields)[2:]]
        arrays = {name: _checked_array(frame, name, original) for name, _ in extra}
        record = frame.record
        if record is None:
            record = {k: v for k, v in camera.items() if getattr(frame.camera, k) is not None}
        npz = record if isinstance(record, bytes) else encode_record(record)

        size = reduced_size(original, self.encoding.max_side)
        picture = frame.rgb
        if isinstance(picture, bytes) and self.encoding.png == "fast":
            picture = decode_png(picture)
        if size != original:
            scale = np.divide(size, original)[::-1]
            picture = resize_rgb(np.asarray(picture), size)
            arrays = resize_arrays(arrays, size, self.source.conventions)
            npz = encode_record(self.source.rescale_record(decode_record(npz), scale))
            for key in ("K", "K_extrapolated"):
                camera[key] = scale_intrinsics(camera[key], scale)

        members = [picture if isinstance(picture, bytes) else encode_png(picture), npz]
        for name, kind in extra:
            array = arrays[name]
            if name in NORMAL_FIELDS and self.encoding.normals == "float16":
                array = array.astype(np.float16)
            packed = self.encoding.arrays == "zstd"
            members.append(
                encode_png(array) if kind == "png" else encode_array(array, packed=packed)
            )
        return Sample(members, [checksum(member) for member in members], camera, size, original)


def _picture_size(frame: Frame) -> tuple[int, int]:
    if isinstance(frame.rgb, bytes):
        width, height = check_png(frame.rgb)[:2]
    elif frame.rgb.dtype == np.uint8 and frame.rgb.shape[2:] == (3,):
        height, width = frame.rgb.shape[:2]
        check_frame_size(height, width)
    else:
        raise ValueError(f"rgb is {frame.rgb.dtype} {frame.rgb.shape}, not uint8 (H, W, 3)")
    if frame.size not in (None, (height, width)):
        raise ValueError(f"its (H, W) is {(height, width)}, but its camera's is {frame.size}")
    return height, width


def _checked_array(frame: Frame, name: str, size: tuple[int, int]) -> Array:
    if name not in frame.arrays:
        raise ValueError(f"it has no {name}, which its scene declares")
    array = np.asarray(frame.arrays[name])
    if name not in ("binding", "placement"):  # tables, not pictures
        shape = (*size, 3) if name in NORMAL_FIELDS else size
        if array.shape != shape:
            raise ValueError(f"its {name} has the shape {array.shape}, not {shape}")
    if name in DEPTH_FIELDS + NORMAL_FIELDS and array.dtype.kind != "f":
        raise ValueError(f"its {name} is {array.dtype}, not floating point")
    if name in ("static", "instance") and array.dtype != np.uint8:
        raise ValueError(f"its {name} is {array.dtype}, not uint8")
    return array


def _camera_values(camera: Camera) -> dict[str, Array]:
    values = {}
    for name, shape in CAMERA_SHAPES.items():
        given = getattr(camera, name)
        values[name] = np.full(shape, np.nan) if given is None else np.array(given, np.float64)
        if values[name].shape != shape:
            raise ValueError(f"its camera's {name} has the shape {values[name].shape}, not {shape}")
    K, pose = values["K"], values["world_from_camera"]
    if not np.isnan(K).all():
        (fx, skew, _), (zero, fy, _), last_row = K.tolist()
        if not (
            np.isfinite(K).all() and min(fx, fy) > 0 and [skew, zero, *last_row] == [0, 0, 0, 0, 1]
        ):
            raise ValueError(
                f"its camera's K is not [[fx, 0, cx], [0, fy, cy], [0, 0, 1]]: {K.tolist()}"
            )
    if not np.isnan(pose).all():
        rotation = pose[:3, :3]
        error = (
            np.abs(rotation @ rotation.T - np.eye(3)).max() + np.abs(pose[3] - [0, 0, 0, 1]).max()
        )
        if not (
            np.isfinite(pose).all() and error < ROTATION_TOLERANCE and np.linalg.det(rotation) > 0
        ):
            raise ValueError("its camera's pose is not a proper rotation and a translation")
    return values
