"""Classifying CIFAR-10 from scratch."""

from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from kfac_analysis.data import published
from kfac_analysis.problems.problem import PROBLEMS, Examples, Problem
from kfac_analysis.problems.residual import normed_convolution
from kfac_analysis.problems.transformer import Blocks


def standardised(images: Tensor, classes: Tensor) -> Examples:
    """By the means and deviations of ImageNet, which pretrained networks expect. CIFAR's own are close."""
    mean, deviation = 255 * torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    return Examples(images.float().sub_(mean).div_(deviation), classes)


class VisionTransformer(nn.Module):
    def __init__(self, width: int = 64) -> None:
        super().__init__()
        self.patches = nn.Conv2d(3, width, 4, stride=4)
        self.class_token = nn.Parameter(torch.zeros(1, 1, width))
        self.positions = nn.Parameter(0.02 * torch.randn(1 + 8 * 8, width))
        self.blocks = Blocks(width)
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, 10)

    def forward(self, images: Tensor) -> Tensor:
        tokens = torch.cat([self.class_token.expand(len(images), -1, -1), self.patches(images).flatten(2).mT], dim=1)
        logits: Tensor = self.head(self.norm(self.blocks(tokens + self.positions)[:, 0]))
        return logits


@PROBLEMS.register("cifar-vit")
def cifar_vit(data_dir: Path | None) -> Problem:
    """A vision transformer classifies CIFAR-10"""
    train, held_out = (standardised(*split) for split in published.cifar10(data_dir))
    return Problem(VisionTransformer, F.cross_entropy, train, held_out, batch_size=64)


class BasicBlock(nn.Module):
    """The block of He et al. (2016). One that widens also halves the image, and projects its shortcut."""

    def __init__(self, fan_in: int, width: int) -> None:
        super().__init__()
        stride = width // fan_in
        self.branch = nn.Sequential(
            *normed_convolution(fan_in, width, stride), nn.ReLU(), *normed_convolution(width, width)
        )
        self.shortcut = nn.Sequential(*(normed_convolution(fan_in, width, stride, size=1) if stride > 1 else []))

    def forward(self, images: Tensor) -> Tensor:
        return F.relu(self.shortcut(images) + self.branch(images))


def _resnet() -> nn.Sequential:
    body = [*normed_convolution(3, 16), nn.ReLU(), BasicBlock(16, 16), BasicBlock(16, 32), BasicBlock(32, 64)]
    return nn.Sequential(*body, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10))


@PROBLEMS.register("cifar-resnet")
def cifar_resnet(data_dir: Path | None) -> Problem:
    """A ResNet-8 with BatchNorm classifies CIFAR-10"""
    train, held_out = (standardised(*split) for split in published.cifar10(data_dir))
    return Problem(_resnet, F.cross_entropy, train, held_out, batch_size=64)
