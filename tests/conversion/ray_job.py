"""Convert on a local Ray cluster of two nodes; the first worker to read a scene dies."""

import dataclasses
import os
import sys
from pathlib import Path

import ray
from ray.cluster_utils import Cluster

import shardify
from shardify.sources import open_source

release, out, marker = sys.argv[1:]
source = open_source(release)
listed = source.scenes


def dying(frames):
    def read(workspace):
        for number, frame in enumerate(frames(workspace)):
            if number == 8 and not Path(marker).exists():
                Path(marker).touch()
                os._exit(1)
            yield frame

    return read


source.scenes = lambda request: [
    dataclasses.replace(s, frames=dying(s.frames)) for s in listed(request)
]
node = {
    "num_cpus": 1,
    "num_gpus": 0,
    "object_store_memory": 80 * 2**20,
    "node_ip_address": "127.0.0.1",
}
cluster = Cluster(initialize_head=True, head_node_args=node | {"include_dashboard": False})
try:
    cluster.add_node(**node)
    os.environ["RAY_ADDRESS"] = cluster.address
    shardify.convert(source, out, executor="ray", shard_size="60KB")
finally:
    ray.shutdown()
    cluster.shutdown()
