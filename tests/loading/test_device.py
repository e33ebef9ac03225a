"""The path for accelerators: on the CPU and the meta device, and on CUDA if there is one."""

import time

import pytest
import torch

from loaders import Augmenter, ClipLoader
from loaders.stages import prefetch
from loaders.stages.transfer import Transfer
from tests.augment.test_module import EVERYTHING, make_batch
from tests.fields.lab import FIELDS
from tests.helpers import numbered_dataset, numbered_frame

CASES = [
    (
        "synth",
        {
            "fields": "rgb rays depth_sharp normal",
            "augment": EVERYTHING,
            "size": (40, 70),
            "clip_hop": 1,
        },
    ),
    ("synth", {"fields": "rgb depth", "dtype": torch.uint8}),
    ("lab", {"fields": [*FIELDS, "rays"], "augment": EVERYTHING, "size": (40, 70)}),
    ("real", {"fields": "rgb rays", "size": (31, 49)}),
    ("syn4d", {"fields": "rgb tracks bindings instance", "views": 2, "augment": "distort"}),
]
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]


def make_loader(request, case, device):
    return ClipLoader(
        request.getfixturevalue(case[0]),
        None,
        shuffle=True,
        batch_size=2,
        clip_length=2,
        device=device,
        **case[1],
    )


def assert_close(found, expected):
    assert found.keys() == expected.keys()
    for key, value in expected.items():
        if not torch.is_tensor(value):
            assert found[key] == value, key
            continue
        mine, value = found[key].cpu().float(), value.float()
        assert torch.equal(mine.isnan(), value.isnan()), key
        # The CPU reduces RGB in bytes, and JPEG's rounding and nearest pixels may tip over.
        wrong = ~torch.isclose(mine, value, 1e-4, 0.02 if key == "rgb" else 1e-4, equal_nan=True)
        if value.ndim > 3 and value.shape[-1] > 8:  # a map: scattered pixels, but no whole line
            assert wrong.float().mean() < 0.03, key
            assert not (wrong.all(-1).any() or wrong.all(-2).any()), key
        else:
            assert not wrong.any(), key


@pytest.mark.parametrize("spoilt", [torch.nan, 0.0])
@pytest.mark.parametrize("key", ["rgb", "depth"])
def test_the_comparison_notices_one_wrong_row(key, spoilt):
    expected, found = (Augmenter(None)(make_batch(8), 0) for _ in range(2))
    expected[key].clamp_(min=0.1), found[key].clamp_(min=0.1)
    assert_close(found, expected)
    found[key][3, 1, ..., 20, :] = spoilt
    with pytest.raises(AssertionError, match=key):
        assert_close(found, expected)


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("device", DEVICES)
def test_whole_batch_on_the_device_equals_the_cpus_workers(request, monkeypatch, case, device):
    expected = list(make_loader(request, case, "cpu"))
    if device == "cpu":
        monkeypatch.setattr(prefetch, "make_transfer", Transfer)
    else:
        torch.set_float32_matmul_precision("high")  # TF32
        request.addfinalizer(lambda: torch.set_float32_matmul_precision("highest"))
    with torch.autocast(device, torch.bfloat16):
        found = list(make_loader(request, case, device))
    for pair in zip(found, expected, strict=True):
        assert_close(*pair)


@pytest.mark.parametrize("case", CASES)
def test_nothing_is_read_back_from_the_device(request, case):
    batch = next(iter(make_loader(request, case, "meta")))
    assert all(value.is_meta for value in batch.values() if torch.is_tensor(value))


@pytest.mark.cuda
@pytest.mark.parametrize("case", CASES)
def test_no_synchronisation_in_the_steady_state(request, case):
    loader = make_loader(request, case, "cuda")
    list(loader)
    torch.cuda.set_sync_debug_mode("error")
    try:
        assert sum(batch["K"].is_cuda for batch in loader) == len(loader)
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.cuda
def test_augmenter_on_cuda_equals_the_cpu():
    augmenter = Augmenter(EVERYTHING, rays=True)
    assert_close(augmenter(make_batch(8, "cuda"), 0), augmenter(make_batch(8), 0))


@pytest.mark.parametrize("slow", [False, True])
@pytest.mark.parametrize("device", DEVICES)
def test_buffers_are_reused_only_when_let_go(tmp_path, device, slow):
    size = (128, 192)
    loader = ClipLoader(
        numbered_dataset(tmp_path, [60], size),
        batch_size=2,
        dtype=torch.uint8,
        device=device,
        workers=4,
    )
    kept, addresses = [], set()
    for step, batch in enumerate(loader):
        if slow:
            torch.cuda._sleep(20_000_000) if device == "cuda" else time.sleep(0.005)
        addresses.add(batch["rgb"].data_ptr())
        view = batch["rgb"][1, 0, :, 5:]  # of every third batch, only a view lives on
        kept.append((batch["frame"][1, 0], view.clone() if step % 3 else view))

    assert len(addresses) < len(loader)
    for frame, pixels in kept:
        assert (
            pixels.movedim(0, -1).cpu().numpy() == numbered_frame(0, int(frame), size)[5:]
        ).all()
