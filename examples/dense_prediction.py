"""`features_only` under a small segmentation head, which learns to find a flower pasted into a landscape."""

from typing import Any

import timm
import torch
import torch.nn.functional as F
from sklearn.datasets import load_sample_images
from torch import nn
from torchvision.transforms import v2

import timm_foldnet  # noqa: F401


class Segmenter(nn.Module):
    def __init__(self, classes: int) -> None:
        super().__init__()
        self.backbone: Any = timm.create_model("foldnet2_h64_n16", pretrained=True, features_only=True)
        # Every level has the same resolution, so the levels join with no pyramid.
        levels: Any = self.backbone.feature_info
        channels = sum(levels.channels())
        self.head = nn.Sequential(nn.BatchNorm2d(channels), nn.Conv2d(channels, classes, 1))

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        logits = self.head(torch.cat(self.backbone(images), 1))
        return F.interpolate(logits, images.shape[2:], mode="bilinear")


def collages(photos: list[torch.Tensor], count: int) -> tuple[torch.Tensor, torch.Tensor]:
    crop = v2.Compose(
        [v2.RandomResizedCrop(32), v2.Normalize(timm.data.IMAGENET_DEFAULT_MEAN, timm.data.IMAGENET_DEFAULT_STD)]
    )
    landscapes, flowers = (torch.stack([crop(photo) for _ in range(count)]) for photo in photos)
    masks = torch.zeros(count, 32, 32, dtype=torch.bool)
    for mask, (y, x) in zip(masks, torch.randint(16, (count, 2)), strict=True):
        mask[y : y + 16, x : x + 16] = True
    return torch.where(masks[:, None], flowers, landscapes), masks.long()


if __name__ == "__main__":
    torch.manual_seed(0)
    photos = [torch.tensor(photo[::4, ::4]).permute(2, 0, 1) / 255 for photo in load_sample_images().images]
    model = Segmenter(2)
    model.backbone.requires_grad_(False).eval()
    optimizer = torch.optim.AdamW(model.head.parameters(), 0.01)
    for _ in range(60):
        images, masks = collages(photos, 8)
        optimizer.zero_grad()
        F.cross_entropy(model(images), masks).backward()
        optimizer.step()
    images, masks = collages(photos, 32)
    found = model.eval()(images).argmax(1)
    print(f"intersection over union: {(found & masks).sum() / (found | masks).sum():.2f}")
