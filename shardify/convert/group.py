"""Converting one group: its scenes are read in order, and their frames encoded in parallel."""

import threading
from collections import deque
from collections.abc import Callable, Generator
from concurrent.futures import Executor, Future
from contextlib import closing
from dataclasses import dataclass

import msgspec

from shardify.convert.encode import Encoder, Sample
from shardify.convert.options import Options
from shardify.convert.pack import Create, Packer
from shardify.convert.plan import GroupPlan
from shardify.format.fields import MAX_FRAMES, sample_key
from shardify.format.index import SceneNotes
from shardify.format.manifest import GroupInfo, MeshInfo, SceneInfo
from shardify.sources import BadSceneError, Scene, Source
from shardify.sources.base import SceneDetails
from shardify.sources.workspace import Workspace


class GroupResult(msgspec.Struct, frozen=True):
    name: str
    planned: tuple[str, ...]
    info: GroupInfo | None
    """None if every scene is bad."""
    bad: dict[str, str]
    meshes: tuple[MeshInfo, ...] = ()
    gaps: dict[str, tuple[str, ...]] = {}


@dataclass(frozen=True)
class Crew:
    """The threads that the groups of one process share."""

    pool: Executor
    threads: int
    """Each group's share of them."""
    stop: threading.Event
    advance: Callable[[int], None]
    """Told the bytes of each frame written."""


class GroupConverter:
    def __init__(
        self, source: Source, plan: GroupPlan, options: Options, crew: Crew, create: Create
    ) -> None:
        self._plan, self._options, self._crew, self._create = plan, options, crew, create
        self._encoder = Encoder(source, plan.fields, options.encoding)
        self.workspace = Workspace(self._write, options.scratch, crew.threads, crew.stop)

    def run(self) -> GroupResult:
        """Pack the good scenes as if the bad ones were not there."""
        plan = self._plan
        bad: dict[str, str] = {}
        tried: set[str] = set()
        with closing(self.workspace):
            while True:
                scenes = [scene for scene in plan.scenes if scene.name not in bad]
                info, newly_bad = self._pack(scenes) if scenes else (None, {})
                if not newly_bad:
                    break
                doubted = newly_bad.keys() - tried if self._encoder.source.remote else set()
                if doubted:
                    self.workspace.close()  # so that shared archives are fetched again too
                tried |= doubted
                bad |= {name: cause for name, cause in newly_bad.items() if name not in doubted}
        meshes = tuple(self.workspace.meshes.values())
        gaps = {kind: tuple(sorted(items)) for kind, items in self.workspace.gaps.items()}
        return GroupResult(plan.name, plan.scene_names, info, bad, meshes, gaps)

    def _pack(self, scenes: list[Scene]) -> tuple[GroupInfo | None, dict[str, str]]:
        plan, members = self._plan, self._encoder.members
        infos, notes = [], {}
        bad: dict[str, str] = {}
        with Packer(self._create, plan.name, members, self._options.shard_bytes) as packer:

            def add(key: str, sample: Sample) -> None:
                # After a bad scene this attempt is lost, and only looks for more of them.
                self._crew.advance(0 if bad else packer.add(key, sample))

            for scene in scenes:
                try:
                    info, scene_notes = self.read_scene(scene, add)
                except BadSceneError as error:
                    bad[scene.name] = str(error)
                    continue
                infos.append(info)
                if scene_notes:
                    notes[scene.name] = scene_notes
            if bad:
                return None, bad
            index = packer.finish(notes)
        shards = tuple(packer.shards)
        return GroupInfo(plan.name, plan.split, tuple(members), index, shards, tuple(infos)), {}

    def read_scene(
        self, scene: Scene, take: Callable[[str, Sample], object]
    ) -> tuple[SceneInfo, SceneNotes | None]:
        """Hand each of the scene's samples to `take`, in order."""
        details, count, sizes = SceneDetails(), 0, None
        with closing(self._encode(scene)) as items:
            for item in items:
                if isinstance(item, SceneDetails):
                    details = item
                    continue
                sizes = sizes or (item.size, item.original_size)
                if item.original_size != sizes[1]:
                    raise BadSceneError(
                        f"frame {count} has the size {item.original_size}, and frame 0 {sizes[1]}"
                    )
                if count == MAX_FRAMES:
                    raise BadSceneError(f"it has more frames than the limit, {MAX_FRAMES:,}")
                take(sample_key(scene.name, count), item)
                count += 1
        if sizes is None:
            raise BadSceneError("it has no frames")
        fields = tuple(field for field in self._plan.fields if field not in details.lacks)
        bound = details.bound_frames
        bits = None if bound is None else f"{sum(1 << frame for frame in bound):x}"
        return SceneInfo(scene.name, count, *sizes, fields, scene.sequence, bits), details.notes

    def _encode(self, scene: Scene) -> Generator[Sample | SceneDetails, None, None]:
        pending: deque[Future[Sample]] = deque()
        number = 0
        try:
            items = iter(scene.frames(self.workspace))
            while True:
                self.workspace.check_stop()
                try:
                    item = next(items, None)
                except BadSceneError:
                    # Report the earliest fault, however far the reading had run ahead.
                    for future in pending:
                        future.result()
                    raise
                if item is None:
                    break
                if isinstance(item, SceneDetails):
                    yield item
                    continue
                pending.append(self._crew.pool.submit(self._encoder, item, number))
                number += 1
                if len(pending) > 2 * self._crew.threads:
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()
        except OSError as error:  # from a source that opens its own files
            raise BadSceneError(str(error)) from None
        finally:
            for future in pending:
                future.cancel()

    def _write(self, path: str, data: bytes) -> None:
        with self._create(path) as file:
            file.write(data)
