"""Dense 3D tracks, computed from depth and from pixels' bindings to animated meshes."""

from loaders.tracks.query import Tracks, query_tracks

__all__ = ["Tracks", "query_tracks"]
