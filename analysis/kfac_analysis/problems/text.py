"""Predicting the next character, or the next word, of Shakespeare."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from kfac_analysis.data import published
from kfac_analysis.errors import InputError
from kfac_analysis.problems.problem import PROBLEMS, Examples, Problem
from kfac_analysis.problems.transformer import Blocks

WINDOW, VOCABULARY = 64, 4096


class CharacterLSTM(nn.Module):
    def __init__(self, alphabet: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(alphabet, 64)
        self.lstm = nn.LSTM(64, 256, batch_first=True)
        self.head = nn.Linear(256, alphabet)

    def forward(self, characters: Tensor) -> Tensor:
        states, _ = self.lstm(self.embedding(characters))
        logits: Tensor = self.head(states)
        return logits


def _narrow_blocks(width: int) -> Blocks:
    return Blocks(width, depth=2, expansion=2, activation="relu")


class CharacterTransformer(nn.Module):
    def __init__(self, alphabet: int, width: int = 128, blocks: Callable[[int], Blocks] = _narrow_blocks) -> None:
        super().__init__()
        self.embedding = nn.Embedding(alphabet, width)
        self.positions = nn.Embedding(WINDOW, width)
        self.blocks = blocks(width)
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, alphabet)

    def forward(self, characters: Tensor) -> Tensor:
        places = torch.arange(characters.shape[1], device=characters.device)
        states = self.embedding(characters) + self.positions(places.expand_as(characters))
        logits: Tensor = self.head(self.norm(self.blocks(states, future=places > places[:, None])))
        return logits


class GPT(CharacterTransformer):
    """The same with GPT-2's blocks, and the embedding as its head."""

    def __init__(self, vocabulary: int) -> None:
        super().__init__(vocabulary, blocks=Blocks)
        self.head = nn.Linear(self.embedding.embedding_dim, vocabulary, bias=False)
        self.head.weight = self.embedding.weight
        # At torch's deviation of 1, a tied head starts with a loss near 100.
        for table in (self.embedding, self.positions):
            nn.init.normal_(table.weight, std=0.02)


def cross_entropy_per_character(logits: Tensor, characters: Tensor) -> Tensor:
    return F.cross_entropy(logits.flatten(0, 1), characters.flatten())


def _next_token(model: Callable[[int], nn.Module], text: Tensor, batch_size: int = 64) -> Problem:
    windows = (part.unfold(0, WINDOW + 1, WINDOW) for part in text.tensor_split([len(text) * 9 // 10]))
    train, held_out = (Examples(rows[:, :-1].contiguous(), rows[:, 1:].contiguous()) for rows in windows)
    alphabet = int(text.max()) + 1
    return Problem(partial(model, alphabet), cross_entropy_per_character, train, held_out, batch_size)


@PROBLEMS.register("shakespeare-lstm")
def shakespeare_lstm(data_dir: Path | None) -> Problem:
    """An LSTM predicts the next character"""
    return _next_token(CharacterLSTM, published.shakespeare(data_dir))


@PROBLEMS.register("shakespeare-transformer")
def shakespeare_transformer(data_dir: Path | None) -> Problem:
    """A two-block transformer predicts the next character"""
    return _next_token(CharacterTransformer, published.shakespeare(data_dir))


@PROBLEMS.register("shakespeare-gpt")
def shakespeare_gpt(data_dir: Path | None) -> Problem:
    """A GPT with a tied head predicts the next word"""
    text = unicodedata.normalize("NFC", published.shakespeare_text(data_dir))  # a loose accent would split its word
    words = re.findall(r"\w+|\S|\n", text.lower())
    if len(words) <= 10 * WINDOW:
        raise InputError(f"input.txt has {len(words)} words and marks, and {10 * WINDOW + 1} are the least.")
    common = Counter(words[: len(words) * 9 // 10]).most_common(VOCABULARY - 1)
    index = {word: rank for rank, (word, _) in enumerate(common, start=1)}  # 0 stands for any other word
    return _next_token(GPT, torch.tensor([index.get(word, 0) for word in words]), batch_size=16)
