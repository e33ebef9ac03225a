"""The Brown-Conrady model on normalised coordinates, as OpenCV has it.

Plain arithmetic, so that it serves the host's NumPy arrays and the device's tensors alike. No
matrix product is used, which autocast or TF32 would round.
"""

from typing import Any

RADIAL_STEPS = 5
"""Enough for every drawn lens, because those that need more are redrawn."""


def distort(x: Any, y: Any, k1: Any, k2: Any, p1: Any, p2: Any) -> tuple[Any, Any]:
    r2 = x * x + y * y
    gain = 1 + r2 * (k1 + k2 * r2) + 2 * (p1 * y + p2 * x)
    return x * gain + p2 * r2, y * gain + p1 * r2


def radial_gain(r2: Any, k1: Any, k2: Any, steps: int = RADIAL_STEPS) -> Any:
    """Undistorted over distorted radius, by Newton's method; `r2` is the latter, squared."""
    # Solves s + a s^3 + b s^5 = 1, whose terms are near 1 at any focal length.
    a, b = k1 * r2, k2 * r2 * r2
    a2, a3, b4, b5 = 2 * a, 3 * a, 4 * b, 5 * b
    gain = (1 + a2 + b4) / (1 + a3 + b5)
    for _ in range(steps - 1):
        square = gain * gain
        slope = b5 * square
        slope += a3
        slope *= square
        slope += 1
        gain *= square
        square *= b4
        square += a2
        gain *= square
        gain += 1
        gain /= slope
    return gain


def undistort(
    xd: Any,
    yd: Any,
    lens: tuple[Any, ...],
    radial_steps: int = RADIAL_STEPS,
    tangential_steps: int = 0,
) -> tuple[Any, Any]:
    k1, k2, p1, p2 = lens
    gain = radial_gain(xd * xd + yd * yd, k1, k2, radial_steps)
    x, y = xd * gain, yd * gain
    for _ in range(tangential_steps):
        ex, ey = distort(x, y, *lens)
        ex, ey = ex - xd, ey - yd
        r2 = x * x + y * y
        common, bend = 1 + r2 * (k1 + k2 * r2) + 2 * (p1 * y + p2 * x), 2 * k1 + 4 * k2 * r2
        jxx, jyy = common + x * (bend * x + 4 * p2), common + y * (bend * y + 4 * p1)
        jxy = bend * x * y + 2 * (p1 * x + p2 * y)
        determinant = jxx * jyy - jxy * jxy
        x, y = x - (jyy * ex - jxy * ey) / determinant, y - (jxx * ey - jxy * ex) / determinant
    return x, y


def keeps_rising(r2: Any, k1: Any, k2: Any, min_slope: float = 0) -> Any:
    """Whether the distorted radius grows by over `min_slope` all the way out to sqrt(r2)."""
    at_end = 1 + r2 * (3 * k1 + 5 * k2 * r2) > min_slope
    dips_before = (k1 < 0) & (10 * k2 * r2 > -3 * k1) & (9 * k1 * k1 >= 20 * k2 * (1 - min_slope))
    return at_end & ~dips_before
