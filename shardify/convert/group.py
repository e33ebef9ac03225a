"""Converting one group: its scenes, one after another, into shards and an index."""

import hashlib
import threading
from collections.abc import Callable
from concurrent.futures import Executor
from contextlib import closing
from dataclasses import dataclass

import msgspec

from shardify.convert.encode import Encoder
from shardify.convert.options import Options
from shardify.convert.pack import Create, Packer
from shardify.convert.plan import GroupPlan
from shardify.convert.sample import Sample
from shardify.convert.scene import ConvertedScene, SceneReader
from shardify.format import Column, tar, version1
from shardify.format.index import Index, IndexFile, encode_index
from shardify.format.manifest import FORMAT_VERSION, GroupInfo, MeshInfo, StoredFile
from shardify.sources import BadSceneError, Scene, Source
from shardify.sources.base import reading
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
class Workers:
    """The threads that the groups of one process share."""

    pool: Executor
    threads: int
    """Each group's share of them."""
    stop: threading.Event
    advance: Callable[[int], None]
    """Told the bytes of each frame written."""


class GroupConverter:
    def __init__(
        self,
        source: Source,
        plan: GroupPlan,
        options: Options,
        workers: Workers,
        create: Create,
        version: int = FORMAT_VERSION,
    ) -> None:
        """An older `version` is for checking and rebuilding the datasets that have it."""
        self._plan, self._options, self._workers = plan, options, workers
        self._create = create
        self._encode_index = version1.encode_index if version == 1 else encode_index
        self._encoder = Encoder(source, plan.wanted, options.encoding, version)
        self.workspace = Workspace(
            self._write, options.scratch, workers.threads, workers.stop, options.video == "keep"
        )
        self.reader = SceneReader(self._encoder, plan.wanted, self.workspace, workers.pool)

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
        plan = self._plan
        converted: list[ConvertedScene] = []
        found: dict[str, Column] = {}
        bad: dict[str, str] = {}
        with Packer(self._create, plan.name, self._options.shard_bytes) as packer:

            def add(key: str, sample: Sample) -> None:
                # After a bad scene this attempt is lost, and only looks for more of them.
                self._workers.advance(0 if bad else packer.add(key, sample))

            for scene in scenes:
                try:
                    converted.append(self.reader.read(scene, add))
                    with reading("beside the scenes before it"):
                        for name, column in converted[-1].columns.items():
                            found[name] = found.get(name, column).joined(column)
                except BadSceneError as error:
                    bad[scene.name] = str(error)
            if bad:
                return None, bad
            shards = packer.finish()
        columns = tuple(found[name] for name in self._encoder.columns if name in found)
        notes = {scene.info.name: scene.notes for scene in converted if scene.notes}
        neighbours = {s.info.name: s.neighbours for s in converted if s.neighbours is not None}
        sightings = {s.info.name: s.sightings for s in converted if s.sightings is not None}
        frame_sizes = {scene.info.name: scene.sizes for scene in converted if scene.sizes}
        index = packer.index.build(columns, notes, neighbours, sightings, frame_sizes)
        file = self._write_index(index)
        column_bytes = Index(index, [shard.path for shard in shards]).column_bytes
        infos = tuple(scene.info for scene in converted)
        return GroupInfo(plan.name, plan.split, columns, file, shards, infos, column_bytes), {}

    def _write_index(self, index: IndexFile) -> StoredFile:
        path, data = tar.index_path(self._plan.name), self._encode_index(index)
        self._write(path, data)
        return StoredFile(path, len(data), hashlib.sha256(data).hexdigest())

    def _write(self, path: str, data: bytes) -> None:
        with self._create(path) as file:
            file.write(data)
