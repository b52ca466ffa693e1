"""Generated records in which much is rare: most of the ids, or one of the classes."""

from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from kfac_analysis.data import generated
from kfac_analysis.problems.problem import PROBLEMS, Examples, Problem

USERS, ITEMS = 10_000, 5_000
RARE = 0.01


def _scorer(inputs: int, width: int = 128) -> nn.Sequential:
    return nn.Sequential(nn.Linear(inputs, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 1))


class Recommender(nn.Module):
    def __init__(self, width: int = 32) -> None:
        super().__init__()
        self.users, self.items = nn.Embedding(USERS, width), nn.Embedding(ITEMS, width)
        # At torch's deviation of 1, a rare id would keep its random start.
        for table in (self.users, self.items):
            nn.init.normal_(table.weight, std=0.05)
        self.scorer = _scorer(3 * width)

    def forward(self, pairs: Tensor) -> Tensor:
        users, items = self.users(pairs[:, 0]), self.items(pairs[:, 1])
        logits: Tensor = self.scorer(torch.cat([users, items, users * items], dim=1))
        return logits


@PROBLEMS.register("generated-recommender")
def recommender(data_dir: Path | None) -> Problem:
    """Long-tailed embeddings of users and items predict clicks; needs no data"""
    examples = Examples(*generated.clicks(550_000, USERS, ITEMS))
    return Problem(
        Recommender, F.binary_cross_entropy_with_logits, examples[:500_000], examples[500_000:], batch_size=1024
    )


@PROBLEMS.register("generated-rare-class")
def rare_class(data_dir: Path | None) -> Problem:
    """An MLP finds the one row in a hundred of a table; needs no data"""
    examples = Examples(*generated.table(150_000, RARE))
    return Problem(
        lambda: _scorer(30), F.binary_cross_entropy_with_logits, examples[:100_000], examples[100_000:], batch_size=256
    )
