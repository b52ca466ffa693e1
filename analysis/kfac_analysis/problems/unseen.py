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
CONTEXT = 8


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


def _sharpening_network(width: int = 48) -> nn.Sequential:
    body = [nn.Conv2d(1, width, 5, padding=2), nn.ReLU(), nn.Conv2d(width, width // 2, 3, padding=1), nn.ReLU()]
    return nn.Sequential(*body, nn.Conv2d(width // 2, 16, 3, padding=1), nn.PixelShuffle(4))


@PROBLEMS.register("mnist-upscaling")
def mnist_upscaling(data_dir: Path | None) -> Problem:
    """Sub-pixel convolutions enlarge MNIST four times"""
    images = (pixels[:, None] for pixels, _ in published.labelled_mnist(data_dir))
    train, held_out = (Examples(F.avg_pool2d(each, 4), each) for each in images)
    return Problem(_sharpening_network, F.mse_loss, train, held_out, batch_size=128)


def _context_network(alphabet: int, width: int = 256) -> nn.Sequential:
    body = [nn.Linear(CONTEXT * 16, width), nn.Tanh(), nn.Dropout(0.1), nn.Linear(width, width), nn.Tanh()]
    return nn.Sequential(nn.Embedding(alphabet, 16), nn.Flatten(), *body, nn.Linear(width, alphabet))


@PROBLEMS.register("shakespeare-mlp")
def shakespeare_mlp(data_dir: Path | None) -> Problem:
    """An MLP predicts a character from the eight before it"""
    text = published.shakespeare(data_dir)
    windows = (part.unfold(0, CONTEXT + 1, 1) for part in text.tensor_split([len(text) * 9 // 10]))
    train, held_out = (Examples(rows[:, :-1], rows[:, -1]) for rows in windows)
    return Problem(partial(_context_network, int(text.max()) + 1), F.cross_entropy, train, held_out, batch_size=512)
