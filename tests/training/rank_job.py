"""One rank of a gloo job: DATASET FOLDER SETTINGS. It all-reduces at each step, and logs it."""

import json
import os
import signal
import sys
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

from loaders import ClipLoader

dataset, folder, settings = sys.argv[1], Path(sys.argv[2]), json.loads(sys.argv[3])
dist.init_process_group("gloo", timeout=timedelta(seconds=60))
rank, world_size = dist.get_rank(), dist.get_world_size()
loader = ClipLoader(
    dataset,
    batch_size=settings["global_batch"] // world_size,
    device="cpu",
    dtype=torch.uint8,
    **settings["loader"],
)
if checkpoints := sorted(folder.glob("step-*")):
    dcp.load({"loader": loader}, checkpoint_id=checkpoints[-1])

for step, batch in enumerate(loader, start=len(checkpoints)):
    if step == settings.get("kill_at") and rank == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    ranks = torch.ones(1)
    dist.all_reduce(ranks)
    assert ranks == world_size
    sums = batch["rgb"].long().sum((1, 2, 3, 4)).tolist()
    own = list(
        zip(batch["scene"], batch["frame"].tolist(), batch["padding"].tolist(), sums, strict=True)
    )
    gathered = [None] * world_size
    dist.all_gather_object(gathered, own)
    if rank == 0:
        with (folder / "log").open("a") as log:
            print(json.dumps([clip for part in gathered for clip in part]), file=log)
    dcp.save({"loader": loader}, checkpoint_id=folder / f"step-{step:03d}")
dist.barrier()
os._exit(0)  # on torch 2.3, destroying a gloo group sometimes hangs
