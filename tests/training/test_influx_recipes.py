"""The leaderboard's file, and the recipe for the official loader's rays."""

import math
import re

import pytest
import torch

from loaders import ClipLoader, write_submission
from shardify import ShardifyError
from tests.helpers import ROOT


def test_rows_without_a_number_are_not_predictions(real, tmp_path):
    rows = [[1.0] * 8, [math.nan] * 8, [math.inf] * 8, [1.0] * 4 + [math.nan] * 4]
    predictions = {("desk_shot2", frame): row for frame, row in enumerate(rows)}
    assert write_submission(tmp_path / "s.json", real, predictions, method_name="m") == 9 - 2


@pytest.mark.parametrize("name", ["", "-a", "my method", "v1.2", "é", "a\n", "a" * 101, None])
def test_method_names_that_the_leaderboard_refuses(real, tmp_path, name):
    with pytest.raises(ShardifyError, match="refuse method_name"):
        write_submission(tmp_path / "s.json", real, {}, method_name=name)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["s", "s.JSON", ".json", ".s.json", "-s.json", "my run.json"])
def test_file_names_that_the_leaderboard_refuses(real, tmp_path, name):
    with pytest.raises(ShardifyError, match="refuse a file"):
        write_submission(tmp_path / name, real, {}, method_name="m")


def test_names_that_the_leaderboard_takes(real, tmp_path):
    path = tmp_path / "any folder" / "_run-1.2.json"
    write_submission(path, real, {}, method_name="_A-9".ljust(100, "z"))
    assert path.exists()


def test_documented_rays_give_a_finite_masked_loss(real):
    page = (ROOT / "docs/migrating.md").read_text()
    (recipe,) = [code for code in re.findall(r"```python\n(.*?)```", page, re.S) if "mask" in code]
    options = {"batch_size": 64, "fields": ["rgb", "rays"], "size": (6, 10), "device": "cpu"}
    (batch,) = ClipLoader(real, None, **options)
    exec(recipe, names := {"batch": batch})
    rays, mask = names["rays"], names["rays_mask"]

    known = batch["K"][:, 0, 0, 0].isfinite()
    assert known.any() and not known.all()
    assert (rays.shape, mask.shape) == ((64, 60, 3), (64, 60))
    assert torch.equal(mask.any(dim=1), known)
    assert torch.equal(rays[known][:, 2 * 10 + 7], batch["rays"][known][:, 0, :, 2, 7])

    predicted = torch.ones_like(rays, requires_grad=True)
    loss = ((predicted - rays).square().sum(dim=2) * mask).sum() / mask.sum()
    loss.backward()
    assert loss.isfinite() and predicted.grad.isfinite().all()
