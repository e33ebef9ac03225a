"""One rank of a gloo job, DATASET FOLDER: four epochs in which rank 1 lags and rank 0 looks."""

import json
import os
import sys
import time
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

from loaders import ClipLoader

dist.init_process_group("gloo", timeout=timedelta(seconds=60))
rank = dist.get_rank()
log = {"named": [], "counted": [], "states": []}
for style in ("named", "counted"):
    loader = ClipLoader(sys.argv[1], batch_size=4, device="cpu", workers=1 + rank)
    if rank == 0:
        next(iter(loader))
    for epoch in range(4):
        if style == "named":
            loader.set_epoch(epoch)
        log[style].append(steps := [])
        for step, batch in enumerate(loader):
            time.sleep(0.03 * rank)
            steps.append(list(zip(batch["scene"], batch["frame"].tolist(), strict=True)))
            log["states"].append(loader.state_dict())
            if step % 2:  # between these, the fast rank runs ahead, into the next epoch too
                dist.all_reduce(torch.ones(1))
            if (epoch, step) == (1, 1):
                break
Path(sys.argv[2], f"{rank}.json").write_text(json.dumps(log))
dist.barrier()
os._exit(0)  # on torch 2.3, destroying a gloo group sometimes hangs
