"""How arrays become members. Each codec is one module here, and is found by itself."""

from shardify.codecs.base import CODECS, Codec, FrameCodec, Part, TwoStepCodec

__all__ = ["CODECS", "Codec", "FrameCodec", "Part", "TwoStepCodec"]
