import json
import subprocess
import sys

import pytest
import torch

from loaders import ClipLoader
from tests.helpers import ROOT, assert_same_batches, free_port


def two_epochs(dataset):
    loader = ClipLoader(dataset, batch_size=8)
    return [b["rgb"][:, 0, :2, 0, 0].mul(255).round().tolist() for _ in range(2) for b in loader]


@pytest.mark.filterwarnings("ignore")
def test_lightning_resumes_from_every_step_and_epoch(numbered, tmp_path):
    from lightning.pytorch.callbacks import ModelCheckpoint

    from tests.training.lightning_job import fit

    def loader():
        return ClipLoader(numbered, batch_size=8, device="cpu")

    callbacks = [
        ModelCheckpoint(tmp_path, "every-{step}", save_top_k=-1, every_n_train_steps=1),
        ModelCheckpoint(tmp_path, "end-{step}", save_top_k=-1, every_n_epochs=1),
    ]
    expected = two_epochs(numbered)
    assert fit(loader(), callbacks=callbacks).seen == expected
    for name, step in [*(("every", step) for step in range(1, 10)), ("end", 5)]:
        assert fit(loader(), tmp_path / f"{name}-step={step}.ckpt").seen == expected[step:], (
            name,
            step,
        )


@pytest.mark.filterwarnings("ignore")
def test_lightning_validates(numbered):
    from tests.training.lightning_job import fit

    train, validation = (
        ClipLoader(numbered, s, batch_size=8, device="cpu") for s in ("train", None)
    )
    model = fit(train, validation=validation)
    assert model.seen == two_epochs(numbered)
    assert model.validated == 2 * 8 + 2 * 41  # the sanity check's two batches, then each epoch


def test_lightning_ddp(numbered, tmp_path):
    subprocess.run(
        [sys.executable, ROOT / "tests/training/lightning_job.py", numbered, tmp_path], check=True
    )
    first, second = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in (0, 1))
    assert [a + b for a, b in zip(first, second, strict=True)] == two_epochs(numbered)


def test_accelerate_resumes(numbered, tmp_path):
    from accelerate import Accelerator

    def set_up():
        accelerator, model = Accelerator(cpu=True), torch.nn.Linear(1, 1)
        model, loader = accelerator.prepare(
            model, ClipLoader(numbered, batch_size=8, augment="distort")
        )
        accelerator.register_for_checkpointing(loader)
        return accelerator, model, loader

    accelerator, model, loader = set_up()
    batches = []
    for step, batch in enumerate(loader):
        accelerator.backward(model(batch["rgb"].mean()[None].cpu()))
        batches.append(batch)
        if step == 1:
            accelerator.save_state(tmp_path)

    accelerator, _, loader = set_up()
    accelerator.load_state(tmp_path)
    assert_same_batches(loader, batches[2:])


@pytest.mark.parametrize("saved_as", ["loader", "wrapped"])
def test_fabric_resumes_in_a_later_epoch(numbered, tmp_path, saved_as):
    from lightning import Fabric

    from loaders.interop.fabric import FabricLoader

    def run(checkpoint=None):
        fabric, loader = Fabric(accelerator="cpu"), ClipLoader(numbered, batch_size=8)
        batches = fabric.setup_dataloaders(FabricLoader(loader))
        state, seen = {"data": loader if saved_as == "loader" else batches}, []
        if checkpoint:
            fabric.load(checkpoint, state)
        for epoch in range(loader.epoch, 3):
            loader.set_epoch(epoch)
            for batch in batches:
                seen.append(batch)
                if len(seen) == 7 and not checkpoint:
                    fabric.save(tmp_path / "7.ckpt", state)
        assert len(batches) == 5
        return seen

    alone = ClipLoader(numbered, batch_size=8, device="cpu")
    expected = [*alone, *alone, *alone]
    assert_same_batches(run(), expected)
    assert_same_batches(run(tmp_path / "7.ckpt"), expected[7:])


def test_tensor_parallel_peers_get_the_same_batch(numbered, tmp_path):
    job = ROOT / "tests/training/mesh_job.py"
    frameworks = ["mesh"]
    if torch.__version__ >= "2.4":  # which the others need for tensor parallelism
        frameworks += ["lightning", "fabric", "accelerate"]
    command = [sys.executable, job, numbered, tmp_path, str(free_port()), *frameworks]
    subprocess.run(command, check=True)
    ranks = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(4)]

    expected = [batch["frame"].tolist() for batch in ClipLoader(numbered, batch_size=8)]
    for framework in frameworks:
        first, its_peer, second, other_peer = (rank[framework] for rank in ranks)
        assert (first, second) == (its_peer, other_peer), framework
        assert [a + b for a, b in zip(first, second, strict=True)] == expected, framework


@pytest.mark.filterwarnings("ignore")
def test_drawn_shapes_resume_under_lightning_and_accelerate(numbered, tmp_path):
    from accelerate import skip_first_batches
    from lightning.pytorch.callbacks import ModelCheckpoint

    from tests.training.lightning_job import fit

    def loader():
        return ClipLoader(numbered, clip_length=(1, 3), frames_per_batch=4, device="cpu")

    saver = ModelCheckpoint(tmp_path, "{step}", save_top_k=-1, every_n_train_steps=3)
    seen, batches = fit(loader(), callbacks=[saver]).seen, list(loader())

    assert len(seen) == 2 * len(batches) == 8 and {len(clips) for clips in seen} == {1, 2, 4}
    for step in (3, 6):
        assert fit(loader(), tmp_path / f"step={step}.ckpt").seen == seen[step:]
    assert_same_batches(skip_first_batches(loader(), 2), batches[2:])
