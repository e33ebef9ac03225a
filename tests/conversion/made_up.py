"""Small sources of a user's own."""

from functools import partial

import numpy as np

import shardify

SIZE = (6, 8)


def camera(focal=10.0, **more):
    return shardify.Camera([[focal, 0, 4], [0, focal, 3], [0, 0, 1]], np.zeros(4), **more)


def frame(level=0, focal=10.0, **more):
    return shardify.Frame(np.full((*SIZE, 3), level, np.uint8), camera(focal), **more)


def given(items, workspace):
    yield from items


def scene(name="s", items=None, **listed):
    items = [frame(0), frame(1)] if items is None else items
    frames = items if callable(items) else partial(given, items)
    return shardify.Scene(name, frames, **{"split": "train"} | listed)


class Listed(shardify.Source):
    def __init__(self, *listed, **attributes):
        self.listed = listed
        vars(self).update(attributes)

    def scenes(self, request):
        return self.listed


def outcome(source, dest, **options):
    return shardify.convert(source, dest, progress=False, **options)
