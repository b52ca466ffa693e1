from itertools import pairwise

from torch import nn


class Backwards(nn.Module):
    """A perceptron whose layers are registered from the last to the first."""

    def __init__(self, *widths):
        super().__init__()
        self.layers = nn.ModuleList([nn.Linear(*pair) for pair in pairwise(widths)][::-1])

    def forward(self, x):
        for layer in self.layers[:0:-1]:
            x = layer(x).tanh()
        return self.layers[0](x)
