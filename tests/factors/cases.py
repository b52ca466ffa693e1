"""A model with every kind of block, and the stored factors. Running this module writes the present version's file."""

from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

import kfac_family as kf

STORED = Path(__file__).parent / "stored"


class Mixed(nn.Module):
    """Its parameters are declared in another order than they are used."""

    def __init__(self):
        super().__init__()
        self.head, self.unused, self.frozen = nn.Linear(4, 3), nn.Linear(2, 2), nn.Linear(4, 4).requires_grad_(False)
        self.embedding, self.conv = nn.Embedding(7, 4, padding_idx=0), nn.Conv1d(4, 4, 2, groups=2)
        self.norm, self.rnn = nn.LayerNorm(4), nn.GRU(4, 4, batch_first=True)
        self.attention = nn.MultiheadAttention(4, 2, batch_first=True)
        self.shift, self.mixer = nn.Parameter(torch.randn(4)), nn.Parameter(torch.randn(4, 4))

    def forward(self, tokens):
        x = self.rnn(self.norm(self.conv(self.embedding(tokens).mT).mT))[0]
        x = self.attention(x[:, :2], x, x)[0] + self.shift.sin()
        return self.head(self.frozen(x @ self.mixer.tanh()).mean(1))


def mixed(device="cpu", dtype=torch.float64):
    """The model, unequal batches, and the loss of a batch."""
    model = Mixed().to(device, dtype)
    batches = [(torch.randint(7, (size, 5)).to(device), torch.randint(3, (size,)).to(device)) for size in (5, 5, 2)]
    return model, batches, lambda batch: F.cross_entropy(model(batch[0]), batch[1])


def joined(batches):
    return [tuple(map(torch.cat, zip(*batches, strict=True)))]


def positions(matrix, block):
    """Where the block's entries lie in a flat vector, as (groups, outputs, inputs)."""
    shapes = {name: tensor.shape for name, tensor in matrix.parameters.items()}
    parts = torch.arange(matrix.shape[0], device=matrix.device).split([shape.numel() for shape in shapes.values()])
    return block.layout.gather({name: part.view(shapes[name]) for name, part in zip(shapes, parts, strict=True)})


def blocks_of(dense, matrix):
    """`dense` without its entries between the blocks and groups of `matrix`."""
    result = torch.zeros_like(dense)
    for block in matrix.blocks.values():
        for index in positions(matrix, block).flatten(1):
            result[index[:, None], index] = dense[index[:, None], index]
    return result


if __name__ == "__main__":
    torch.manual_seed(0)
    model, batches, loss = mixed()
    matrices = {fit.__name__: fit(model, batches, loss=loss) for fit in (kf.kfac, kf.ekfac)}
    vector = torch.randn(matrices["kfac"].shape[0], dtype=torch.float64)
    stored = {name: (each.state_dict(), vector, each.to_dense() @ vector) for name, each in matrices.items()}
    torch.save(stored, STORED / f"version-{stored['kfac'][0]['version']}.pt")
