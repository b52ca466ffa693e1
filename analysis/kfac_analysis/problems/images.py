"""Dense networks that regress on images: the noise in a digit, and the brightness at a place."""

import math
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from kfac_analysis.data import published
from kfac_analysis.problems.problem import PROBLEMS, Examples, Problem
from kfac_analysis.problems.residual import Residual

PIXELS = 14 * 14
OCTAVES = 5


def _noisy(images: Tensor, generator: torch.Generator) -> Examples:
    digits = 2 * F.avg_pool2d(images[:, None], 2).flatten(1) - 1
    angles = math.pi / 2 * torch.rand(len(digits), 1, generator=generator)
    noise = torch.randn(digits.shape, generator=generator)
    mixed = angles.cos() * digits + angles.sin() * noise
    return Examples(torch.cat([mixed, angles.cos(), angles.sin()], dim=1), noise)


def _noise_network(width: int = 256) -> nn.Sequential:
    blocks = (
        Residual(nn.LayerNorm(width), nn.Linear(width, width), nn.SiLU(), nn.Linear(width, width)) for _ in range(2)
    )
    return nn.Sequential(nn.Linear(PIXELS + 2, width), *blocks, nn.Linear(width, PIXELS))


@PROBLEMS.register("mnist-noise")
def mnist_noise(data_dir: Path | None) -> Problem:
    """A residual MLP predicts the noise added to small digits"""
    generator = torch.Generator().manual_seed(0)
    train, held_out = (_noisy(images, generator) for images in published.mnist_images(data_dir))
    return Problem(_noise_network, F.mse_loss, train, held_out, batch_size=128)


def _coordinate_network(width: int = 128) -> nn.Sequential:
    hidden = (layer for _ in range(2) for layer in (nn.Linear(width, width), nn.GELU()))
    return nn.Sequential(nn.Linear(4 * OCTAVES, width), nn.GELU(), *hidden, nn.Linear(width, 1))


@PROBLEMS.register("face-coordinates")
def face_coordinates(data_dir: Path | None) -> Problem:
    """A coordinate network fits one portrait"""
    portrait = published.olivetti(data_dir)[0]
    places = torch.cartesian_prod(*(torch.arange(side) for side in portrait.shape))
    phases = (math.pi * places[..., None] / len(portrait) * 2 ** torch.arange(OCTAVES)).flatten(1)
    brightness = ((portrait - portrait.mean()) / portrait.std()).reshape(-1, 1)
    examples, held_out = Examples(torch.cat([phases.sin(), phases.cos()], dim=1), brightness), (places % 2 == 1).all(1)
    return Problem(_coordinate_network, F.mse_loss, examples[~held_out], examples[held_out], batch_size=1024)
