"""Syn4D: multiview Unreal renders, with pixels bound to the triangles of animated meshes."""

from shardify.sources.syn4d.release import Syn4D

__all__ = ["Syn4D"]
