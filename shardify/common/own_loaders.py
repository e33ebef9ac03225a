"""For a repository whose own `loaders` package hides ours."""

import runpy
import sys
from pathlib import Path


def join_loaders() -> None:
    """Call this in your `loaders/__init__.py`, and that package has our names beside its own."""
    theirs, folder = sys.modules["loaders"], Path(__file__).parents[2] / "loaders"
    theirs.__path__.append(str(folder))
    ours = runpy.run_path(str(folder / "__init__.py"), {"__path__": []})
    for name in (*ours["__all__"], "__getattr__"):
        vars(theirs).setdefault(name, ours[name])
