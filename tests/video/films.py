"""Small videos of many kinds, and FFmpeg's own reading of them."""

import io
from functools import cache, partial

import av
import cv2
import numpy as np

import shardify
from tests.helpers import convert

SIZE = 48, 64
STEADY = "b-adapt=0:scenecut=0:log-level=none"


@cache
def film(frames=40, codec="libx264", pixels="yuv420p", settings="keyint=10", size=SIZE, seed=0):
    """A pan across blobs, so that every frame differs and is predicted from others."""
    blobs = np.random.default_rng(seed).integers(0, 256, (size[0] // 4, 64, 3), np.uint8)
    wall = cv2.resize(blobs, (size[1] + 211, size[0] + 13), interpolation=cv2.INTER_CUBIC)
    out = io.BytesIO()
    with av.open(out, "w", format="mp4") as file:
        options = {f"{codec.removeprefix('lib')}-params": f"{STEADY}:{settings}"}
        stream = file.add_stream(codec, 25, options=options)
        (stream.height, stream.width), stream.pix_fmt = size, pixels
        for n in range(frames):
            view = wall[n % 13 :, n % 211 :][: size[0], : size[1]]
            file.mux(stream.encode(av.VideoFrame.from_ndarray(view.copy(), "rgb24")))
        file.mux(stream.encode())
    return out.getvalue()


def played(data):
    with av.open(io.BytesIO(data)) as file:
        return np.array([frame.to_ndarray(format="rgb24") for frame in file.decode(video=0)])


def packets(data):
    with av.open(io.BytesIO(data)) as file:
        return [bytes(packet) for packet in file.demux(video=0) if packet.size]


def slices(data):
    """The last unit of each packet: its picture, without the encoder's notes."""
    found = []
    for rest in packets(data):
        while (end := 4 + int.from_bytes(rest[:4], "big")) < len(rest):
            rest = rest[end:]
        found.append(rest)
    return found


def camera():
    return shardify.Camera(np.diag([60.0, 60, 1]), np.zeros(4))


class Films(shardify.Source):
    def __init__(self, folder, videos, frames=None, change=iter):
        self.folder, self.videos, self.wanted, self.change = folder, videos, frames, change
        folder.mkdir(exist_ok=True)
        for name, data in videos.items():
            (folder / f"{name}.mp4").write_bytes(data)

    def scenes(self, request):
        return [shardify.Scene(n, partial(self.frames, n), split="train") for n in self.videos]

    def frames(self, name, workspace):
        pictures = shardify.video_pictures(self.folder / f"{name}.mp4", workspace, self.wanted)
        for picture in self.change(pictures):
            yield shardify.Frame(picture, camera())


def kept(folder, *data, frames=None, change=iter, video="keep", **options):
    """The scenes are named a, b, c and so on."""
    source = Films(folder / "films", dict(zip("abcdef", data, strict=False)), frames, change)
    return convert(source, folder / video, video=video, **options)
