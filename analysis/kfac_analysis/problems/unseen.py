"""Two problems that had no part in choosing the defaults. Keep it so: they are the test of those."""

from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

from kfac_analysis.data import generated, published
from kfac_analysis.problems.problem import PROBLEMS, Examples, Problem
from kfac_analysis.problems.recurrent import LastState

CROPS, HOLE = 50, slice(7, 17)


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
