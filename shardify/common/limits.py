"""Claims beyond these are refused before anything is allocated."""

MAX_FRAMES = 1_000_000
MAX_PIXELS = 2**25
MAX_MEMBER_BYTES = 2**29


def check_frame_size(height: int, width: int) -> None:
    if min(height, width) < 1 or height * width > MAX_PIXELS:
        raise ValueError(f"it claims {width} x {height} pixels; the limit is 1 to {MAX_PIXELS:,}")
