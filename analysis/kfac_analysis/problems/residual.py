"""Two residual networks with normalisation layers: a regression and a classifier."""

from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from kfac_analysis.data import generated, published
from kfac_analysis.problems.problem import PROBLEMS, Examples, Problem

LINKS, NOISE = 8, 0.01
CROPS, PORTRAITS, HELD_OUT_PORTRAITS = 50, 10, 2


class Residual(nn.Sequential):
    def forward(self, input: Tensor) -> Tensor:
        branch: Tensor = super().forward(input)  # type: ignore[no-untyped-call]
        return input + branch


def _dense_network(width: int = 128) -> nn.Sequential:
    blocks = (
        Residual(nn.LayerNorm(width), nn.Linear(width, width), nn.GELU(), nn.Linear(width, width)) for _ in range(3)
    )
    return nn.Sequential(nn.Linear(LINKS, width), *blocks, nn.Linear(width, 2))


@PROBLEMS.register("arm-regression")
def arm_regression(data_dir: Path | None) -> Problem:
    """A residual MLP finds the tip of a robot arm; needs no data"""
    examples = Examples(*generated.arm(60_000, LINKS, NOISE))
    return Problem(_dense_network, F.mse_loss, examples[:50_000], examples[50_000:], batch_size=256)


def normed_convolution(fan_in: int, fan_out: int, stride: int = 1, size: int = 3) -> list[nn.Module]:
    return [nn.Conv2d(fan_in, fan_out, size, stride, padding=size // 2, bias=False), nn.BatchNorm2d(fan_out)]


def _convolutional_network() -> nn.Sequential:
    layers: list[nn.Module] = []
    for fan_in, width in ((1, 16), (16, 32)):
        block = Residual(*normed_convolution(width, width), nn.ReLU(), *normed_convolution(width, width))
        layers += [*normed_convolution(fan_in, width, stride=2), nn.ReLU(), block, nn.ReLU()]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 40))


@PROBLEMS.register("faces-resnet")
def faces_resnet(data_dir: Path | None) -> Problem:
    """A small ResNet tells 40 people apart"""
    crops = generated.faces(published.olivetti(data_dir), CROPS).view(-1, 1, 25, 25)
    portrait = torch.arange(len(crops)) // CROPS
    examples, held_out = Examples(crops, portrait // PORTRAITS), portrait % PORTRAITS < HELD_OUT_PORTRAITS
    return Problem(_convolutional_network, F.cross_entropy, examples[~held_out], examples[held_out], batch_size=128)
