"""Networks small enough for dense curvature matrices. They need no data."""

from collections.abc import Callable
from functools import partial
from itertools import pairwise
from pathlib import Path

import torch.nn.functional as F
from torch import Tensor, nn

from kfac_analysis.data import generated
from kfac_analysis.problems.autoencoders import binary_entropy
from kfac_analysis.problems.problem import PROBLEMS, Examples, Problem
from kfac_analysis.problems.recurrent import LastState

TRAINING, HELD_OUT, BATCH_SIZE = 2048, 512, 64


def _problem(model: Callable[[], nn.Module], loss: Callable[[Tensor, Tensor], Tensor], examples: Examples) -> Problem:
    return Problem(model, loss, examples[:TRAINING], examples[TRAINING:], BATCH_SIZE)


def _curves(side: int) -> Tensor:
    return F.adaptive_max_pool2d(generated.curves(TRAINING + HELD_OUT).view(-1, 1, 28, 28), side)


def tanh_network(*widths: int) -> nn.Sequential:
    layers = [layer for pair in pairwise(widths) for layer in (nn.Linear(*pair), nn.Tanh())]
    return nn.Sequential(*layers[:-1])


@PROBLEMS.register("small-autoencoder")
def small_autoencoder(data_dir: Path | None) -> Problem:
    """36-20-12-20-36 on coarse curves, for `compare`; needs no data"""
    images = _curves(6).flatten(1)
    return _problem(partial(tanh_network, 36, 20, 12, 20, 36), binary_entropy, Examples(images, images))


def _convolutional_network() -> nn.Sequential:
    convolutions = [nn.Conv2d(1, 8, 3), nn.Tanh(), nn.Conv2d(8, 8, 3, stride=2), nn.Tanh()]
    return nn.Sequential(*convolutions, nn.Flatten(), nn.Linear(8 * 3 * 3, 4))


@PROBLEMS.register("small-cnn")
def small_cnn(data_dir: Path | None) -> Problem:
    """Two convolutions find a curve's darkest quadrant, for `compare`; needs no data"""
    images = _curves(10)
    return _problem(
        _convolutional_network, F.cross_entropy, Examples(images, F.avg_pool2d(images, 5).flatten(1).argmax(1))
    )


@PROBLEMS.register("small-lstm")
def small_lstm(data_dir: Path | None) -> Problem:
    """An LSTM adds two of 6 numbers, for `compare`; needs no data"""
    return _problem(
        partial(LastState, nn.LSTM, 2, 12, 1), F.mse_loss, Examples(*generated.adding(TRAINING + HELD_OUT, length=6))
    )
