"""What the index says about a scene as a whole."""

from typing import Any

import msgspec


class SceneObject(msgspec.Struct, frozen=True):
    """Something that moves in a scene, and that pixels may be bound to."""

    name: str
    mesh: str | None
    """The name of one of the manifest's meshes; None if it was not to be had."""


class SceneNotes(msgspec.Struct, frozen=True, omit_defaults=True):
    objects: tuple[SceneObject, ...] = ()
    captions: tuple[tuple[int, int, str], ...] = ()
    """First frame, last frame and text."""
    extras: dict[str, Any] = {}
    """What only this kind of source has. Each is an attribute of the notes too."""

    def __getattr__(self, name: str) -> Any:
        try:
            return self.extras[name]
        except KeyError:
            raise AttributeError(f"These notes have no {name!r}.") from None
