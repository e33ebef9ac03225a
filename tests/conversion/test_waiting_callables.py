"""Callables that read a global or an attribute, while their generator runs on."""

import threading
from functools import partial
from types import SimpleNamespace

import pytest

import shardify
from tests.conversion.made_up import Listed, frame, outcome, scene

NUMBER = 0


def read_global():
    return NUMBER


class Moving:
    """Its callables wait until the generator has ended."""

    def __init__(self, load):
        self.load, self.ended = load, threading.Event()
        self.t, self.calls, self.cache = 0, 0, None
        self.reader = SimpleNamespace(position=0)

    def frames(self, workspace):
        global NUMBER
        for t in range(3):
            self.t = self.reader.position = NUMBER = t
            yield partial(self.load, self, t)
        self.ended.set()

    @property
    def current(self):
        return self.t

    def wait(self):
        assert self.ended.wait(30)

    def counting(self, t):
        self.wait()
        self.calls += 1
        self.cache = self.cache or [0, 1, 2]
        return frame(self.cache[t])


STALE = {
    r"Moving\.t": lambda own, _: own.wait() or frame(own.current),
    r"SimpleNamespace\.position": lambda own, _: own.wait() or frame(own.reader.position),
    r"callables\.NUMBER": lambda own, _: own.wait() or frame(read_global()),
}


@pytest.mark.parametrize(("name", "load"), STALE.items(), ids=["property", "nested", "global"])
def test_what_changes_under_a_callable_is_named(tmp_path, name, load):
    with pytest.raises(shardify.ShardifyError, match=f"{name} changed while a callable"):
        outcome(Listed(scene("s", Moving(load).frames)), tmp_path, workers=3)


def test_what_a_callable_does_not_read_or_sets_itself_may_change(tmp_path):
    outcome(Listed(scene("s", Moving(Moving.counting).frames)), tmp_path, workers=3)
    assert [shardify.open(tmp_path)["s", t]["rgb"].max() for t in range(3)] == [0, 1, 2]
