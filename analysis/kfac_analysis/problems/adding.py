"""The adding problem, which tests a plain recurrent network's memory."""

from functools import partial
from pathlib import Path

import torch.nn.functional as F
from torch import nn

from kfac_analysis.data import generated
from kfac_analysis.problems.problem import PROBLEMS, Examples, Problem
from kfac_analysis.problems.recurrent import LastState


@PROBLEMS.register("adding-rnn")
def adding_rnn(data_dir: Path | None) -> Problem:
    """A tanh RNN adds two of 50 numbers; needs no data"""
    examples = Examples(*generated.adding(22_000, length=50))
    return Problem(
        partial(LastState, nn.RNN, 2, 100, 1), F.mse_loss, examples[:20_000], examples[20_000:], batch_size=100
    )
