"""What a path within an environment's folder or archive says of its file."""

import re
from collections.abc import Collection

_OWN_FILE = re.compile(
    r"(?P<kind>mp4|png|ground_truth/meta_exr_csv|exr_layers/(?:depth|masks)|\w+_safetensors)/"
    r"(?P<clip>[^/]+?)(?:/.+|_camera\.csv|_index\.json|\.safetensors|\.mp4)"
)
_FIELDS_OF_KIND = {
    "exr_layers/depth": {"depth"},
    "exr_layers/masks": {"tracks", "instance"},
    "tracking_safetensors": {"tracks"},
    "env_mask_safetensors": {"tracks"},
}


def is_telltale(member: str) -> bool:
    """Whether only an archive of Syn4D would hold it."""
    return bool(
        re.search(r"/(be_seq|meta_exr_csv/|exr_layers/|\w+_safetensors/|seq_\d{6}_)", member)
    )


def owner(path: str) -> str:
    """The clip that a file belongs to; nothing for one that all share."""
    match = _OWN_FILE.fullmatch(path)
    return match["clip"] if match else ""


def is_needed(path: str, clips: Collection[str], fields: Collection[str]) -> bool:
    if match := _OWN_FILE.fullmatch(path):
        serves = _FIELDS_OF_KIND.get(match["kind"], {"rgb"})
        return match["clip"] in clips and not serves.isdisjoint(fields)
    return path.startswith("be_seq")
