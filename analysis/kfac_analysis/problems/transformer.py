"""The body of every transformer here."""

from torch import Tensor, nn


class Blocks(nn.ModuleList):
    """Pre-norm blocks with four heads. `nn.TransformerEncoder` would start them all from the same weights."""

    def __init__(self, width: int, depth: int = 4, expansion: int = 4, activation: str = "gelu") -> None:
        super().__init__(
            nn.TransformerEncoderLayer(width, 4, expansion * width, 0.0, activation, batch_first=True, norm_first=True)
            for _ in range(depth)
        )

    def forward(self, states: Tensor, future: Tensor | None = None) -> Tensor:
        for block in self:
            states = block(states, future, is_causal=future is not None)
        return states
