"""A dataset's summary."""

from collections import Counter
from typing import Any

import msgspec

from shardify.format import Manifest
from shardify.format.schema import Schema


def describe(manifest: Manifest) -> dict[str, Any]:
    """JSON values, from the manifest alone."""

    def totals(split: str | None) -> dict[str, Any]:
        groups = [group for group in manifest.groups if split in (None, group.split)]
        scenes = [scene for group in groups for scene in group.scenes]
        return {
            "scenes": len(scenes),
            "frames": sum(scene.frames for scene in scenes),
            "shards": sum(len(group.shards) for group in groups),
            "bytes": sum(shard.size for group in groups for shard in group.shards),
            "fields": dict(Counter(field for scene in scenes for field in scene.fields)),
            "sizes": sorted({scene.size for scene in scenes}),
        }

    return {
        "format_version": manifest.format_version,
        "source": manifest.source,
        "checksum": manifest.checksum,
        **totals(None),
        "splits": {split: totals(split) for split in manifest.splits},
        "meshes": len(manifest.meshes),
        "encoding": msgspec.to_builtins(manifest.encoding),
        "columns": msgspec.to_builtins(Schema(manifest.groups).columns),
        "skipped": manifest.skipped,
    }
