"""A Lightning module that records its clips. As a script, DATASET FOLDER: DDP on two ranks."""

import json
import sys
from pathlib import Path

import lightning
import torch

from loaders import ClipLoader


class Recorder(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(1))
        self.seen, self.validated = [], 0

    def training_step(self, batch):
        self.seen.append(batch["rgb"][:, 0, :2, 0, 0].mul(255).round().tolist())
        return self.weight * batch["rgb"].mean()

    def validation_step(self, batch):
        self.validated += int((~batch["padding"]).sum())

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def fit(loader, checkpoint=None, validation=None, **options):
    model, quiet = (
        Recorder(),
        {"logger": False, "enable_progress_bar": False, "enable_model_summary": False},
    )
    trainer = lightning.Trainer(
        accelerator="cpu",
        max_epochs=2,
        enable_checkpointing="callbacks" in options,
        **quiet,
        **options,
    )
    trainer.fit(model, loader, validation, ckpt_path=checkpoint)
    return model


if __name__ == "__main__":
    # The loader is made before Lightning starts the second rank, as users do.
    model = fit(ClipLoader(sys.argv[1], batch_size=4, device="cpu"), devices=2, strategy="ddp")
    Path(sys.argv[2], f"{model.global_rank}.json").write_text(json.dumps(model.seen))
