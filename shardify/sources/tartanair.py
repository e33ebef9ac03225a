"""TartanAir v1 and v2: zips as downloaded, extracted folders, or something between."""

import logging
import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from typing import NamedTuple

import numpy as np

from shardify.codecs.npy import decode_array
from shardify.codecs.npz import decode_record
from shardify.codecs.png import check_png, decode_png_samples
from shardify.common.arrays import Array, Floats, Size
from shardify.format import Conventions, Credit
from shardify.sources.base import (
    UNLISTED,
    BadSceneError,
    Camera,
    Frame,
    LazyFrame,
    Release,
    Request,
    Scene,
    intrinsics,
    reading,
)
from shardify.sources.files import Entry, stored_entry
from shardify.sources.workspace import Workspace
from shardify.sources.zips import zip_entries
from shardify.storage import FileInfo, Store

log = logging.getLogger("shardify")

V1_CAMERAS = ("left", "right")
V2_CAMERAS = tuple(
    f"{side}cam_{direction}"
    for direction in ("front", "right", "back", "left", "top", "bottom")
    for side in "lr"
)
"""The pinholes, in the order of their views: stereo pairs, from the front one on."""
V1_SIZE, V2_SIZE = (480, 640), (640, 640)
DIFFICULTIES = ("Easy", "Hard", "Data_easy", "Data_hard")
V2_NAMES = {
    "amusement": "amusementpark",
    "endofworld": "endoftheworld",
    "neighborhood": "modularneighborhood",
    "seasonsforest": "seasonalforest",
    "westerndesert": "westerndeserttown",
}
"""Of the environments that v1 spells differently."""

FLOW_ZERO, FLOW_STEPS_PER_PIXEL, FLOW_LARGEST = 2**15, 64, 2**16 - 1
HIDDEN, OUT_OF_VIEW = 1, 100
"""In a flow mask."""
QUATERNION_TOLERANCE = 0.01
ZIPS_PEEKED = 3

_CAMERA = r"(?P<camera>left|right|[lr]cam_\w+)"
_FILES = {
    "rgb": rf"image_{_CAMERA}/(?P<frame>\d{{6}})_(?P=camera)\.png",
    "depth": rf"depth_{_CAMERA}/(?P<frame>\d{{6}})_(?P=camera)_depth\.(?:npy|png)",
    "segmentation": rf"seg_{_CAMERA}/(?P<frame>\d{{6}})_(?P=camera)_seg\.(?:npy|png)",
    "flow": rf"flow(?:_{_CAMERA})?/(?P<frame>\d{{6}})_(?P<to>\d{{6}})_\w*flow\.(?:np[yz]|png)",
    "flow_mask": r"flow/(?P<frame>\d{6})_(?P<to>\d{6})_mask\.npy",
    "camera": rf"pose_{_CAMERA}\.txt",
}
_PATTERNS = {content: re.compile(rf"/{pattern}$") for content, pattern in _FILES.items()}
_ZIP_CONTENTS = {"image": "rgb", "depth": "depth", "seg": "segmentation", "flow": "flow"}
_ZIP = re.compile(
    # v1's downloader joins the folders' names to the file's with `_`.
    rf"(?:/(?P<environment>[^/]+)[/_](?P<difficulty>{'|'.join(DIFFICULTIES)})[/_]|/)"
    rf"(?P<modality>{'|'.join(_ZIP_CONTENTS)})_(?:{_CAMERA}|flow|(?P<mask>mask))\.zip$"
)
_VARIANT = re.compile(r"(?<=.)(day|night|spring|summer|autumn|fall|winter|intext|2)+$")


class _View(NamedTuple):
    """One camera of one trajectory."""

    trajectory: str
    """`<environment>/<difficulty>/P000`, or the folder of one that is in no environment."""
    environment: str | None
    camera: str


class _File(NamedTuple):
    view: _View
    content: str
    """The field that it holds."""
    frame: int


class _Zip(NamedTuple):
    """What a zip's path says of it."""

    file: FileInfo
    content: str
    camera: str
    environment: str | None
    prefix: str
    """Of its trajectories' names; empty if the zip was moved out of its folders."""

    def may_hold(self, view: _View) -> bool:
        return view.camera == self.camera and view.trajectory.startswith(self.prefix)


@dataclass
class _Holdings:
    """A view's files, by content."""

    zipped: dict[str, list[FileInfo]] = field(default_factory=lambda: defaultdict(list))
    loose: dict[str, list[FileInfo]] = field(default_factory=lambda: defaultdict(list))
    frames: Counter[str] = field(default_factory=Counter)

    def chosen(self, contents: Collection[str]) -> dict[str, list[FileInfo]]:
        """Beside its zip, a folder may be half extracted."""
        files = {c: held for c, held in (self.loose | self.zipped).items() if c in contents}
        if poses := files.get("camera"):
            # Each modality brings a copy. That which came with the pictures is the surest.
            pictures = files.get("rgb", poses)[0].path
            files["camera"] = [max(poses, key=lambda p: _shared_length(p.path, pictures))]
        return files


class TartanAir(Release):
    name = "tartanair"
    credit = Credit(
        "TartanAir",
        "https://tartanair.org",
        "cc-by-4.0",
        "Wang, Zhu, Wang, Hu, Qiu, Wang, Hu, Kapoor and Scherer. TartanAir: A Dataset to Push "
        "the Limits of Visual SLAM. IROS 2020.",
    )
    # The sky is a sphere at about 10 km or more, whose z is less towards the picture's corners.
    conventions = Conventions(max_depth_m=1000)
    kinds = {"flow": "flow", "flow_mask": "labels", "segmentation": "labels"}

    looks_for = (
        "image_left.zip or image_lcam_front.zip and the like, or a trajectory's extracted "
        "image_left/000000_left.png or image_lcam_front/000000_lcam_front.png"
    )

    @classmethod
    def evidence(cls, store: Store, files: Sequence[FileInfo]) -> str | None:
        moved_zips = []
        for file in files:
            if "image_" not in file.path:
                continue
            if (found := _classify(store, file.path)) and found.content == "rgb":
                return file.path
            if (archive := _classify_zip(store, file)) and archive.content == "rgb":
                if archive.environment:
                    return file.path
                moved_zips.append(file)
        return next((f.path for f in islice(moved_zips, ZIPS_PEEKED) if _is_ours(store, f)), None)

    def scenes(self, request: Request) -> Iterator[Scene]:
        contents = set(request.fields)
        if contents & {"flow", "flow_mask"}:
            contents |= {"flow", "depth"}  # v2's masks lie in its flow, which depth vets
        views, broken = self._list(contents, request)
        without_pictures = []
        for view, holdings in views.items():
            files = holdings.chosen(contents)
            if files.keys() <= {"camera"}:  # a zip holds the poses of other cameras too
                continue
            faults = {archive: error for archive, error in broken.items() if archive.may_hold(view)}
            files |= {archive.content: [archive.file] for archive in faults}
            if "rgb" in files:
                error = next(iter(faults.values()), None)
                yield self._scene(view, files, holdings.frames, request, error)
            elif request.selects(_scene_name(view)):
                without_pictures.append(_scene_name(view))
        for archive, error in broken.items():
            if archive.content == "rgb":
                name = posixpath.join(archive.prefix, archive.camera) + UNLISTED
                place = _place(archive.environment) if archive.environment else None
                yield Scene.bad(name, error, fields=("rgb",), split_id=place, files=[archive.file])
        if without_pictures:
            message = "Cameras left out, whose images are not downloaded: %d, such as %s."
            log.warning(message, len(without_pictures), min(without_pictures))

    def _list(
        self, contents: Collection[str], request: Request
    ) -> tuple[dict[_View, _Holdings], dict[_Zip, BadSceneError]]:
        """The pinhole views, and the zips that cannot be listed."""
        views: dict[_View, _Holdings] = defaultdict(_Holdings)
        broken: dict[_Zip, BadSceneError] = {}
        cameras = set()
        for file in self.files:
            if found := _classify(self.store, file.path):
                views[found.view].loose[found.content].append(file)
                if found.content != "camera":
                    cameras.add(found.view.camera)
        for holdings in views.values():
            holdings.frames.update({content: len(held) for content, held in holdings.loose.items()})
        for file in self.files:
            if not (archive := _classify_zip(self.store, file)):
                continue
            cameras.add(archive.camera)
            if not (_is_pinhole(archive.camera) and _is_wanted(archive, contents, request)):
                continue
            try:
                members = _zip_members(self.store, file)
            except BadSceneError as error:
                broken[archive] = error
                continue
            for (view, content), entries in members.items():
                views[view].zipped[content].append(file)
                views[view].frames[content] = len(entries)
        if skipped := sorted(camera for camera in cameras if not _is_pinhole(camera)):
            log.warning("Only the pinhole cameras are converted, not %s.", ", ".join(skipped))
        return {view: held for view, held in views.items() if _is_pinhole(view.camera)}, broken

    def _scene(
        self,
        view: _View,
        files: dict[str, list[FileInfo]],
        frames: Counter[str],
        request: Request,
        error: BadSceneError | None,
    ) -> Scene:
        fields = {"camera", *files}
        if "flow" in files and view.camera in V2_CAMERAS:
            fields.add("flow_mask")
        scene = partial(
            Scene,
            fields=tuple(name for name in request.fields if name in fields),
            split=None if view.environment else "train",
            split_id=_place(view.environment) if view.environment else view.trajectory,
            expected_frames=frames["rgb"],
            expected_size=_published_size(view.camera),
            files=list(dict.fromkeys(file for c in sorted(files) for file in files[c])),
            sequence=view.trajectory,
            alias=f"{view.trajectory}/{view.camera}",
        )
        name = _scene_name(view)
        if error:
            return scene(name, Scene.bad(name, error).frames)
        return scene(name, partial(_frames, self.store, view, files, request.fields))


def _is_pinhole(camera: str) -> bool:
    return camera in V1_CAMERAS or camera in V2_CAMERAS


def _published_size(camera: str) -> Size:
    return V1_SIZE if camera in V1_CAMERAS else V2_SIZE


def _scene_name(view: _View) -> str:
    """Numbered, since views come in the order of their names."""
    cameras = V1_CAMERAS if view.camera in V1_CAMERAS else V2_CAMERAS
    return f"{view.trajectory}/{cameras.index(view.camera):02d}_{view.camera}"


def _place(environment: str) -> str:
    """What an environment's seasons, hours and versions share."""
    place = _VARIANT.sub("", environment.lower().replace("_", ""))
    return V2_NAMES.get(place, place)


def _shared_length(path: str, other: str) -> int:
    return len(posixpath.commonpath([path, other]))


def _full_path(store: Store, path: str) -> str:
    """The folders above the one that the user gave may name the environment."""
    return posixpath.normpath(store.locate(path))


def _classify(store: Store, path: str) -> _File | None:
    for content, pattern in _PATTERNS.items():
        if match := pattern.search(f"/{path}"):
            parts = match.groupdict()
            frame = int(parts.get("frame", 0))
            if int(parts.get("to", frame + 1)) != frame + 1:  # flow made for a longer step
                return None
            view = _view(store, path[: match.start()].rstrip("/"), parts.get("camera") or "left")
            return _File(view, content, frame) if view else None
    return None


def _view(store: Store, folder: str, camera: str) -> _View | None:
    *above, name = _full_path(store, folder).split("/")
    parent = above[-1] if above else ""
    if parent in DIFFICULTIES:
        environment = next(part for part in reversed(above) if part not in DIFFICULTIES)
        return _View(f"{environment}/{parent}/{name}", environment, camera)
    if parent in ("Data_omni", "Data_diff", "Data_anymal"):  # TartanGround, with other terms
        return None
    return _View(folder or name, None, camera)


def _classify_zip(store: Store, file: FileInfo) -> _Zip | None:
    if not (file.path.endswith(".zip") and (match := _ZIP.search(_full_path(store, file.path)))):
        return None
    content = "flow_mask" if match["mask"] else _ZIP_CONTENTS[match["modality"]]
    environment = match["environment"]
    prefix = f"{environment}/{match['difficulty']}/" if environment else ""
    return _Zip(file, content, match["camera"] or "left", environment, prefix)


def _is_wanted(archive: _Zip, contents: Collection[str], request: Request) -> bool:
    return archive.content in contents and (
        not archive.environment
        or request.may_select(archive.prefix)
        or request.selects(_place(archive.environment))
    )


def _is_ours(store: Store, file: FileInfo) -> bool:
    try:
        return bool(_zip_members(store, file))
    except BadSceneError:
        return False


def _zip_members(store: Store, file: FileInfo) -> dict[tuple[_View, str], list[tuple[int, Entry]]]:
    """By view and content, with their frames; as if the zip were extracted where it lies."""
    members = defaultdict(list)
    folder = posixpath.dirname(file.path)
    for name, entry in zip_entries(store, file).items():
        if found := _classify(store, posixpath.join(folder, name)):
            members[found.view, found.content].append((found.frame, entry))
    if not members:
        raise BadSceneError(f"{file.path} holds no file of a TartanAir trajectory")
    return members


def _entries(
    store: Store, view: _View, content: str, file: FileInfo, workspace: Workspace
) -> list[tuple[int, Entry]]:
    if archive := _classify_zip(store, file):
        # A slot for each kind of zip, since the cameras of a trajectory take turns.
        slot = f"{archive.content} of {archive.camera}"
        members = workspace.shared(slot, file.path, lambda _: _zip_members(store, file))
        return members.get((view, content), [])
    found = _classify(store, file.path)
    return [(found.frame, stored_entry(store, file))] if found else []


def _by_frame(entries: Sequence[tuple[int, Entry]]) -> dict[int, Entry]:
    frames: dict[int, Entry] = {}
    # Flow may be there both as published and as made later, in floats, whose name sorts last.
    for frame, entry in sorted(entries, key=lambda pair: posixpath.basename(pair[1].place)):
        earlier = frames.get(frame)
        if earlier and posixpath.basename(earlier.place) == posixpath.basename(entry.place):
            raise BadSceneError(f"{earlier.place} and {entry.place} are both frame {frame}")
        frames[frame] = entry
    return frames


def _frames(
    store: Store,
    view: _View,
    files: dict[str, list[FileInfo]],
    fields: Collection[str],
    workspace: Workspace,
) -> Iterator[LazyFrame]:
    numbered = {
        content: _by_frame([e for f in held for e in _entries(store, view, content, f, workspace)])
        for content, held in files.items()
    }
    if not (pose_file := numbered.pop("camera", {}).get(0)):
        raise BadSceneError(f"{view.trajectory}/pose_{view.camera}.txt is missing")
    poses = _read_poses(pose_file)
    for content in sorted(numbered.keys() - {"flow", "flow_mask"}, key=lambda c: (c != "rgb", c)):
        _check_complete(numbered[content], len(poses), pose_file.place)
    if "depth" in fields and "depth" not in numbered:
        workspace.note_gap("Scenes whose depth is not downloaded", _scene_name(view))
    for content in numbered.keys() & {"flow", "flow_mask"}:
        numbered[content].pop(len(poses) - 1, None)  # an excerpt's last frame has no next one
        if not numbered[content].keys() >= set(range(len(poses) - 1)):
            workspace.note_gap(f"Scenes with {content} for only some frames", _scene_name(view))

    for frame in range(len(poses)):
        loaded = {c: (e[frame].place, e[frame].read()) for c, e in numbered.items() if frame in e}
        yield partial(_frame, loaded, _published_size(view.camera), poses[frame : frame + 2])


def _check_complete(entries: dict[int, Entry], poses: int, pose_place: str) -> None:
    folder = posixpath.dirname(entries[min(entries)].place)
    if absent := set(range(max(entries))) - entries.keys():
        raise BadSceneError(f"{folder} lacks frame {min(absent)}")
    if len(entries) != poses:
        raise BadSceneError(f"{folder} has {len(entries)} frames, but {pose_place} {poses} poses")


def _read_poses(entry: Entry) -> Floats:
    """(N, 4, 4) world from camera, with our camera axes."""
    with reading(entry.place):
        lines = entry.read().decode("utf-8-sig").splitlines()
    poses = []
    for number, line in enumerate(lines, start=1):
        if words := line.partition("#")[0].split():
            with reading(f"{entry.place}, line {number}"):
                poses.append(_pose(words))
    return np.array(poses)


def _pose(words: Sequence[str]) -> Floats:
    if len(words) != 7:
        raise ValueError("it is not the 7 numbers `tx ty tz qx qy qz qw`, with spaces between")
    values = np.array([float(word) for word in words])
    length = np.sqrt(np.sum(values[3:] ** 2))
    if not (np.isfinite(values).all() and abs(length - 1) <= QUATERNION_TOLERANCE):
        raise ValueError("it is not a position and a unit quaternion, `tx ty tz qx qy qz qw`")
    x, y, z, w = values[3:] / length
    forward = 1 - 2 * (y * y + z * z), 2 * (x * y + z * w), 2 * (x * z - y * w)
    right = 2 * (x * y - z * w), 1 - 2 * (x * x + z * z), 2 * (y * z + x * w)
    down = 2 * (x * z + y * w), 2 * (y * z - x * w), 1 - 2 * (x * x + y * y)
    pose = np.eye(4)
    pose[:3] = np.column_stack([right, down, forward, values[:3]])
    return pose


def _frame(loaded: dict[str, tuple[str, bytes]], published: Size, poses: Floats) -> Frame:
    """`poses` are this frame's and the next one's."""
    origin, picture = loaded["rgb"]
    with reading(origin):
        width, height = check_png(picture)[:2]
        if height * published[1] != width * published[0]:
            raise ValueError(
                f"its (H, W) is {(height, width)}, not {published} or that at another scale, "
                "so its intrinsics are unknown"
            )
    arrays: dict[str, Array] = {}
    for content, (place, data) in loaded.items():
        if content != "rgb":
            with reading(place):
                arrays |= _decode(content, posixpath.splitext(place)[1], data)
    if (
        "flow" in arrays
        and "depth" in arrays
        and arrays["flow"].shape[:-1] == arrays["depth"].shape
    ):
        behind = _passes_behind(arrays["depth"], poses)
        if behind.any():
            arrays["flow"] = np.where(behind[..., None], np.nan, arrays["flow"])
    return Frame(
        picture, Camera(_pinhole(height, width), np.zeros(4), poses[0]), arrays, origin=origin
    )


def _pinhole(height: int, width: int) -> Array:
    """Every camera sees 90 degrees across."""
    return intrinsics(width / 2, width / 2, width / 2, height / 2)


def _decode(content: str, suffix: str, data: bytes) -> dict[str, Array]:
    if suffix == ".npy":
        return {content: decode_array(data)}
    if suffix == ".npz":
        return _generated_flow(decode_record(data))
    samples = decode_png_samples(data)
    if content == "flow":
        return _published_flow(samples)
    return {content: _depth(samples) if content == "depth" else samples}


def _depth(samples: Array) -> Array:
    """Blue, green, red and alpha are the bytes of a little-endian float32."""
    if samples.dtype != np.uint8 or samples.shape[2:] != (4,):
        raise ValueError("it is not the 8-bit RGBA PNG in which TartanAir packs depth")
    packed = samples.copy()
    packed[..., 0], packed[..., 2] = samples[..., 2], samples[..., 0]
    return packed.view("<f4")[..., 0]


def _published_flow(samples: Array) -> dict[str, Array]:
    """Blue is x, green is y, and red the mask. Hidden points keep their flow, which is true."""
    if samples.dtype != np.uint16 or samples.shape[2:] != (3,):
        raise ValueError("it is not the 16-bit RGB PNG in which TartanAir packs flow")
    mask, y, x = np.moveaxis(samples, -1, 0)
    flow = np.stack([x, y], axis=-1, dtype=np.float32)
    flow -= FLOW_ZERO
    flow /= FLOW_STEPS_PER_PIXEL
    clipped = (np.minimum(x, y) == 0) | (np.maximum(x, y) == FLOW_LARGEST)
    flow[clipped] = np.nan
    return {"flow": flow, "flow_mask": mask.astype(np.uint8)}


def _generated_flow(record: dict[str, Array]) -> dict[str, Array]:
    """As the official toolkit makes it from depth and poses: a batch of one, channels first."""
    for key, axes in (("flow_fwd", 4), ("fov_mask_fwd", 3), ("covisible_mask_fwd", 3)):
        if key not in record or record[key].ndim != axes or len(record[key]) != 1:
            raise ValueError(f"it has no {key} of {axes} axes, the first of length 1")
    in_view, seen = record["fov_mask_fwd"][0], record["covisible_mask_fwd"][0]
    mask = np.where(in_view, np.where(seen, 0, HIDDEN), OUT_OF_VIEW)
    return {"flow": np.moveaxis(record["flow_fwd"][0], 0, -1), "flow_mask": mask.astype(np.uint8)}


@np.errstate(all="ignore")
def _passes_behind(depth: Array, poses: Floats) -> Array:
    """Where the point lies behind the next frame's camera, so that its flow means nothing."""
    height, width = depth.shape
    (focal, _, centre_x), (_, _, centre_y), _ = _pinhole(height, width)
    next_forward = poses[1, :3, 2]
    along_x, along_y, along_z = next_forward @ poses[0, :3, :3]
    advance = next_forward @ (poses[1, :3, 3] - poses[0, :3, 3])
    across = along_x * (np.arange(width) + 0.5 - centre_x) / focal
    down = along_y * (np.arange(height) + 0.5 - centre_y) / focal + along_z
    return np.asarray(depth * (across + down[:, None]) <= advance)
