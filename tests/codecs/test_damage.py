"""Spoilt members give a ValueError or an array, and nothing else. FUZZ_ROUNDS asks for more."""

import contextlib
import os

import numpy as np
import pytest
import torch

from shardify.codecs import TwoStepCodec
from tests.codecs.members import decoder_for, directions, loaded

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", 400))
SIZE = 21, 30
CHANCE = np.random.default_rng(0)
DEPTH = CHANCE.uniform(1, 1.1, SIZE).astype(np.float32)
CASES = {
    "compact depth": (DEPTH, "compact"),
    "compact normals": (directions(CHANCE, SIZE), "compact"),
    "compact lengths": (directions(CHANCE, SIZE) * 0.5, "compact"),
    "zstd": (DEPTH, "zstd"),
    "jpeg": (CHANCE.integers(0, 256, (*SIZE, 3), np.uint8), "jpeg", "colour"),
}


def spoilt(data, chance):
    data = bytearray(data)
    for _ in range(chance.integers(1, 4)):
        place = chance.integers(min(len(data), chance.choice([20, 200, 2**20])) or 1)
        noise = chance.bytes(chance.integers(1, 5))
        end = place + chance.choice([0, len(noise), len(noise), len(noise), len(data)])
        digit = str(chance.integers(-1, 10)).encode()  # for an npy header
        data[place:end] = [noise, noise, b"", b"\xff" * len(noise), digit][chance.integers(5)]
    return memoryview(bytes(data))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("case", CASES)
def test_fuzzed_members(case):
    array, decoder = CASES[case][0], decoder_for(*CASES[case])
    codec, chance, refused = decoder.codec, np.random.default_rng(1), 0
    sound = codec.encode([array])
    for _ in range(ROUNDS):
        data = spoilt(sound, chance)
        try:
            loaded(decoder, data, array.shape)
        except ValueError:
            refused += 1
        with contextlib.suppress(ValueError):
            decoder.as_stored(data, [0])
        for factor in codec.reductions[:1]:
            with contextlib.suppress(ValueError):
                codec.decode_reduced(data, SIZE, factor, np.empty((11, 15, 3), np.uint8))
    assert refused > ROUNDS / 3


@pytest.mark.parametrize("case", CASES)
def test_every_cut_is_refused(case):
    array, decoder = CASES[case][0], decoder_for(*CASES[case])
    sound = decoder.codec.encode([array])
    for end in range(0, len(sound) - 3, 7):  # the last three bytes may be only an end mark
        with pytest.raises(ValueError):
            loaded(decoder, sound[:end], array.shape)


@pytest.mark.parametrize("case", ["compact depth", "compact normals"])
def test_last_step_takes_any_bytes_and_is_the_same_in_torch(case):
    array, decoder = CASES[case][0], decoder_for(*CASES[case])
    codec, chance = decoder.codec, np.random.default_rng(2)
    assert isinstance(codec, TwoStepCodec)
    parts = codec.constants() | {
        name: chance.integers(-128, 128, (3, *shape)).astype(dtype)
        for name, (shape, dtype) in decoder.parts(array.shape).items()
    }
    codec.finish(np, parts, expected := np.empty((3, *array.shape), np.float32))
    tensors = {name: torch.from_numpy(part) for name, part in parts.items()}
    codec.finish(torch, tensors, found := torch.empty(3, *array.shape))
    assert np.array_equal(found, expected)
