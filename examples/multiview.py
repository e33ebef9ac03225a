"""Train a tiny model that predicts poses and depth, on a mix whose datasets differ in labels.

python examples/multiview_data.py && python examples/multiview.py configs/mixes/multiview.yaml
"""

import sys

import torch
from torch import nn
from torch.nn import functional

from loaders import ClipLoader

PATCH, WIDTH = 14, 48


class Model(nn.Module):
    """The patches of all a clip's frames attend to each other, for any number and size."""

    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Conv2d(3 + 2, WIDTH, PATCH, PATCH)
        self.first_frame = nn.Parameter(torch.randn(WIDTH))
        layer = nn.TransformerEncoderLayer(WIDTH, 2, 2 * WIDTH, dropout=0, batch_first=True)
        self.attend = nn.TransformerEncoder(layer, 2)
        self.to_pose, self.to_map = nn.Linear(WIDTH, 12), nn.Conv2d(WIDTH, 2 * PATCH**2, 1)

    def forward(self, rgb: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """B S 3 H W to poses in the first camera's axes (B S 3 4), log depth, and sky logits."""
        lead, images = rgb.shape[:2], rgb.flatten(0, 1)
        identity = torch.eye(2, 3, device=rgb.device).expand(len(images), 2, 3)
        places = functional.affine_grid(identity, images.shape, False).movedim(-1, 1)
        patches = self.embed(torch.cat([images, places], dim=1)).movedim(1, -1).unflatten(0, lead)
        patches = torch.cat([patches[:, :1] + self.first_frame, patches[:, 1:]], dim=1)
        patches = self.attend(patches.flatten(1, 3)).view(patches.shape)
        maps = functional.pixel_shuffle(self.to_map(patches.flatten(0, 1).movedim(-1, 1)), PATCH)
        poses = self.to_pose(patches.mean(dim=(2, 3))).unflatten(-1, (3, 4))
        return poses, *maps.unflatten(0, lead).unbind(2)


def masked_mean(errors: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    """0 for a batch without that label. Indexing by the mask would wait for the GPU."""
    return (errors * mask).sum() / mask.sum().clamp(min=1)


def losses(model: Model, batch: dict) -> torch.Tensor:
    """Of poses, depth and sky. B V T becomes B S: the model does not tell views from times."""
    rgb, poses, depth, sky = (
        batch[key].flatten(1, 2) for key in ("rgb", "world_from_camera", "depth", "sky")
    )
    found_poses, log_depth, sky_logits = model(rgb)
    poses, known = poses[..., :3, :], depth > 0
    sky_errors = functional.binary_cross_entropy_with_logits(
        sky_logits, sky.float(), reduction="none"
    )
    return torch.stack(
        [
            masked_mean((found_poses - poses.nan_to_num()).abs(), poses.isfinite()),
            masked_mean((log_depth - depth.clamp(min=1e-6).log()).abs(), known),
            masked_mean(sky_errors, known | sky),
        ]
    )


def train(loader: ClipLoader) -> torch.Tensor:
    torch.manual_seed(0)
    model = Model().to(loader.device)
    optimiser = torch.optim.AdamW(model.parameters(), 2e-3)
    history = []
    for step, batch in enumerate(loader, start=1):
        terms = losses(model, batch)
        optimiser.zero_grad()
        terms.sum().backward()
        optimiser.step()
        history.append(terms.detach())
        if step % 100 == 0:
            pose, depth, sky = torch.stack(history[-100:]).mean(dim=0).tolist()
            print(f"step {step}: pose {pose:.3f}, depth {depth:.3f}, sky {sky:.3f}", flush=True)
    return torch.stack(history)


if __name__ == "__main__":
    train(ClipLoader.from_file(sys.argv[1]))
