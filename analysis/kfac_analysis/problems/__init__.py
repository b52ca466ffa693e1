"""The built-in problems. Importing their modules registers them."""

from kfac_analysis.problems import (
    adding,
    autoencoders,
    cifar,
    cnn,
    finetuning,
    forecast,
    images,
    residual,
    small,
    tabular,
    text,
    unseen,
)
from kfac_analysis.problems.problem import PROBLEMS, Examples, Problem

__all__ = [
    "PROBLEMS",
    "Examples",
    "Problem",
    "adding",
    "autoencoders",
    "cifar",
    "cnn",
    "finetuning",
    "forecast",
    "images",
    "residual",
    "small",
    "tabular",
    "text",
    "unseen",
]
