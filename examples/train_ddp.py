"""Data-parallel training that resumes mid-epoch, on any number of ranks.

torchrun --nproc-per-node 4 examples/train_ddp.py DATASET checkpoint.pt

Every node must see the checkpoint at that path.
"""

import argparse
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

from loaders import ClipLoader


def save(parts: dict, checkpoint: Path) -> None:
    partial = checkpoint.with_suffix(".partial")
    torch.save({name: part.state_dict() for name, part in parts.items()}, partial)
    partial.replace(checkpoint)


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("dataset")
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--global-batch", type=int, default=12)
    args = parser.parse_args()

    dist.init_process_group("nccl" if torch.cuda.is_available() else "gloo")
    batch_size, rest = divmod(args.global_batch, dist.get_world_size())
    if rest:
        parser.error(f"--global-batch must be a multiple of the {dist.get_world_size()} ranks")
    loader = ClipLoader(args.dataset, batch_size=batch_size, augment="influx_pp")
    if loader.device.type == "cuda":
        torch.cuda.set_device(loader.device)
    network = nn.Sequential(
        nn.Conv2d(3, 8, 14, 14), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 1)
    )
    model = nn.parallel.DistributedDataParallel(network.to(loader.device))
    optimiser = torch.optim.AdamW(model.parameters(), 1e-2)

    saved = {"model": model, "optimiser": optimiser, "loader": loader}
    if args.checkpoint.exists():
        for name, state in torch.load(args.checkpoint, "cpu").items():
            saved[name].load_state_dict(state)

    for epoch in range(loader.epoch, args.epochs):
        loader.set_epoch(epoch)
        for step, batch in enumerate(loader):
            log_focal = batch["K"][:, 0, 0, :1].log()
            known = log_focal.isfinite()  # a camera value that the source lacks is NaN
            errors = (model(batch["rgb"][:, 0]) - log_focal.nan_to_num()).abs()
            loss = (errors * known).mean()
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
            if dist.get_rank() == 0 and step % 100 == 0:  # the loader's state is the same on all
                save(saved, args.checkpoint)
                print(f"epoch {epoch}: loss {loss.item():.3f}")
    if dist.get_rank() == 0:
        save(saved, args.checkpoint)
    dist.barrier()  # or gloo's threads may still hold tensors as Python exits
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
