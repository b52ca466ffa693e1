"""A regression with little noise, on strongly correlated inputs."""

from pathlib import Path

import torch.nn.functional as F
from torch import nn

from kfac_analysis.data import generated
from kfac_analysis.problems.problem import PROBLEMS, Examples, Problem

SEEN, AHEAD, FORECASTS = 31, 10, 16  # each forecast reads SEEN samples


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
