"""Members that are made, read and spoilt without a dataset."""

import numpy as np

from shardify.format import Column
from shardify.format.decoder import Decoder


def decoder_for(array, codec, kind=None, **units):
    kind = kind or ("normal" if array.ndim == 3 else "depth")
    return Decoder(Column("x", "x", kind, codec, array.dtype.str, array.shape[2:], units))


def loaded(decoder, data, shape):
    decoder.decode_into(memoryview(data), {0: (room := np.empty(shape, decoder.dtype))})
    return room


def degrees_between(a, b):
    a, b = np.asarray(a, np.float64), np.asarray(b, np.float64)
    return np.degrees(np.arctan2(np.linalg.norm(np.cross(a, b), axis=-1), (a * b).sum(-1)))


def directions(chance, size):
    vectors = chance.standard_normal((*size, 3))
    return (vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)).astype(np.float32)
