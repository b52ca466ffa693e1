"""Training all of a pretrained network, under a new head."""

from copy import deepcopy
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from kfac_analysis.data import pretrained, published
from kfac_analysis.errors import InputError
from kfac_analysis.problems.cifar import standardised
from kfac_analysis.problems.problem import PROBLEMS, Examples, Problem

ENCODER, RESNET = "sentence-transformers/all-MiniLM-L6-v2", "microsoft/resnet-18"
TRAINING, HELD_OUT = 5000, 1000
MARKS, TOKENS = ".?!,;:", 16


def _spread(examples: Examples, count: int) -> Examples:
    """At even steps, because data may be stored in order."""
    count = min(count, len(examples))
    return examples[torch.arange(count) * len(examples) // count]


class LineClassifier(nn.Module):
    def __init__(self, encoder: Any) -> None:
        super().__init__()
        self.encoder = deepcopy(encoder).train()
        self.encoder.pooler = None  # the head reads the mean of the tokens, as in pretraining
        self.head = nn.Linear(encoder.config.hidden_size, len(MARKS) + 1)

    def forward(self, tokens: Tensor) -> Tensor:
        real = tokens != self.encoder.config.pad_token_id
        states = self.encoder(tokens, attention_mask=real).last_hidden_state
        logits: Tensor = self.head((states * real[..., None]).sum(1) / real.sum(1, keepdim=True))
        return logits


def spoken_lines(text: str) -> tuple[list[str], Tensor]:
    """Lines without their last marks, and the class of each: 0 for no mark, or else its place in MARKS from 1."""
    rows = [row.strip() for row in text.splitlines()]
    # A line after an empty one names the speaker.
    lines = [line for before, line in pairwise(rows) if before and line]
    if len(lines) < 10:
        raise InputError(f"input.txt has {len(lines)} lines that follow another, and 10 are the least.")
    return [line.rstrip(MARKS) for line in lines], torch.tensor([MARKS.find(line[-1]) + 1 for line in lines])


@PROBLEMS.register("shakespeare-finetuning")
def shakespeare_finetuning(data_dir: Path | None) -> Problem:
    """A pretrained text encoder restores a line's last mark; needs transformers"""
    lines, classes = spoken_lines(published.shakespeare_text(data_dir))
    examples, cut = Examples(pretrained.tokens(ENCODER, lines, TOKENS), classes), len(lines) * 9 // 10
    train, held_out = _spread(examples[:cut], TRAINING), _spread(examples[cut:], HELD_OUT)
    return Problem(
        partial(LineClassifier, pretrained.network(ENCODER)), F.cross_entropy, train, held_out, batch_size=16
    )


class ImageClassifier(nn.Module):
    def __init__(self, resnet: Any) -> None:
        super().__init__()
        self.resnet = deepcopy(resnet).train()
        self.head = nn.Linear(resnet.config.hidden_sizes[-1], 10)

    def forward(self, images: Tensor) -> Tensor:
        # The network shrinks an image 32 times, which would leave its last stage a single pixel.
        features = self.resnet(F.interpolate(images, scale_factor=2, mode="bilinear")).pooler_output
        logits: Tensor = self.head(features.flatten(1))
        return logits


@PROBLEMS.register("cifar-finetuning")
def cifar_finetuning(data_dir: Path | None) -> Problem:
    """A pretrained ResNet-18 classifies CIFAR-10; needs transformers"""
    splits = zip(published.cifar10(data_dir), (TRAINING, HELD_OUT), strict=True)
    chosen = (_spread(Examples(*split), count) for split, count in splits)
    train, held_out = (standardised(each.inputs, each.targets) for each in chosen)
    return Problem(
        partial(ImageClassifier, pretrained.network(RESNET)), F.cross_entropy, train, held_out, batch_size=32
    )
