"""What a sample can hold, how its members are named, and how large it may be."""

from collections.abc import Iterable

DEPTH_FIELDS = ("depth", "depth_sharp")
NORMAL_FIELDS = ("normal", "normal_sharp")

MEMBERS_OF_FIELD: dict[str, tuple[str, ...]] = {
    "rgb": ("png",),
    "camera": ("npz",),
    **{field: (f"{field}.npy",) for field in DEPTH_FIELDS + NORMAL_FIELDS},
    "tracks": ("static.png", "binding.npy", "placement.npy"),
    "instance": ("instance.png",),
    "caption": (),  # kept in the index
}
FIELDS = tuple(MEMBERS_OF_FIELD)
BASE_FIELDS = ("rgb", "camera")
"""Every sample has these."""

PACKED_SUFFIX = "z"
"""Turns `depth.npy` into `depth.npyz`, the name of the same array compressed."""

INTRINSICS = ("fx", "fy", "cx", "cy", "k1", "k2", "p1", "p2")
"""In the order of InFlux-Real's npz and of its leaderboard."""

MAX_FRAMES = 1_000_000
MAX_PIXELS = 2**25
MAX_MEMBER_BYTES = 2**29


def stored_name(member: str, *, packed: bool) -> str:
    return member + PACKED_SUFFIX if packed and member.endswith(".npy") else member


def members_of(fields: Iterable[str], *, packed: bool = False) -> list[str]:
    """The extensions of a sample's members, in their order in the tar."""
    wanted = set(fields)
    return [
        stored_name(member, packed=packed)
        for field, members in MEMBERS_OF_FIELD.items()
        if field in wanted
        for member in members
    ]


def sample_key(scene: str, frame: int) -> str:
    return f"{scene}/{frame:06d}"


def split_key(key: str) -> tuple[str, int]:
    scene, _, frame = key.rpartition("/")
    return scene, int(frame)


def check_frame_size(height: int, width: int) -> None:
    if min(height, width) < 1 or height * width > MAX_PIXELS:
        raise ValueError(f"it claims {width} x {height} pixels; the limit is 1 to {MAX_PIXELS:,}")
