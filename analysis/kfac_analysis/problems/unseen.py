"""Problems that had no part in choosing the defaults. Keep it so: they are the test of those."""

from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from kfac_analysis.data import generated, published
from kfac_analysis.problems.problem import PROBLEMS, Examples, Problem
from kfac_analysis.problems.recurrent import LastState

CROPS, HOLE = 50, slice(7, 17)
SEEN, AHEAD, FORECASTS = 31, 10, 16  # each forecast reads SEEN samples


@PROBLEMS.register("mnist-gru")
def mnist_gru(data_dir: Path | None) -> Problem:
    """A GRU classifies MNIST, a row at a time"""
    train, held_out = (Examples(*split) for split in published.labelled_mnist(data_dir))
    return Problem(partial(LastState, nn.GRU, 28, 96, 10), F.cross_entropy, train, held_out, batch_size=128)


def _hourglass() -> nn.Sequential:
    down = [nn.Conv2d(1, 16, 4, 2, 1), nn.SiLU(), nn.Conv2d(16, 32, 4, 2, 1), nn.SiLU()]
    across = [nn.Conv2d(32, 32, 3, padding=1), nn.SiLU(), nn.Conv2d(32, 32, 3, padding=1), nn.SiLU()]
    return nn.Sequential(
        *down, *across, nn.ConvTranspose2d(32, 16, 4, 2, 1), nn.SiLU(), nn.ConvTranspose2d(16, 1, 4, 2, 1)
    )


@PROBLEMS.register("faces-inpainting")
def faces_inpainting(data_dir: Path | None) -> Problem:
    """A convolutional hourglass fills a hole in a face"""
    crops = generated.faces(published.olivetti(data_dir), CROPS).view(-1, 1, 25, 25)[..., :24, :24].contiguous()
    holed = crops.clone()
    holed[..., HOLE, HOLE] = 0
    examples, held_out = Examples(holed, crops), torch.arange(len(crops)) >= len(crops) * 4 // 5
    return Problem(_hourglass, F.mse_loss, examples[~held_out], examples[held_out], batch_size=64)


class Mixer(nn.Module):
    """Two blocks, each an MLP across the 16 patches and then one across the channels."""

    def __init__(self, width: int = 64) -> None:
        super().__init__()
        self.patches = nn.Conv2d(1, width, 7, stride=7)
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(5))
        self.mlps = nn.ModuleList(
            nn.Sequential(nn.Linear(size, 2 * size), nn.GELU(), nn.Linear(2 * size, size)) for size in (16, width) * 2
        )
        self.head = nn.Linear(width, 10)

    def forward(self, images: Tensor) -> Tensor:
        states = self.patches(images[:, None]).flatten(2).mT
        for index, mlp in enumerate(self.mlps):
            normed = self.norms[index](states)
            states = states + (mlp(normed) if index % 2 else mlp(normed.mT).mT)
        logits: Tensor = self.head(self.norms[-1](states).mean(1))
        return logits


@PROBLEMS.register("mnist-mixer")
def mnist_mixer(data_dir: Path | None) -> Problem:
    """An MLP-Mixer classifies MNIST"""
    train, held_out = (Examples(*split) for split in published.labelled_mnist(data_dir))
    return Problem(Mixer, F.cross_entropy, train, held_out, batch_size=128)


def _dilated_network(width: int = 32) -> nn.Sequential:
    layers: list[nn.Module] = []
    for level in range(4):
        layers += [nn.Conv1d(width if level else 1, width, 3, dilation=2**level), nn.ELU()]
    return nn.Sequential(*layers, nn.Conv1d(width, 3, 1))


@PROBLEMS.register("lorenz-forecast")
def lorenz_forecast(data_dir: Path | None) -> Problem:
    """Dilated convolutions forecast the Lorenz system; needs no data"""
    paths = generated.lorenz(24_000, SEEN + FORECASTS + AHEAD - 1)
    examples = Examples(paths[:, :1, :-AHEAD].contiguous(), paths[..., -FORECASTS:].contiguous())
    return Problem(_dilated_network, F.mse_loss, examples[:20_000], examples[20_000:], batch_size=128)
