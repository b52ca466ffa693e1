"""The model of the problems that give one answer for a whole sequence."""

from torch import Tensor, nn


class LastState(nn.Module):
    """A recurrent layer, and a linear head on its last state."""

    def __init__(self, kind: type[nn.RNN | nn.GRU | nn.LSTM], inputs: int, width: int, outputs: int) -> None:
        super().__init__()
        self.name = kind.__name__.lower()
        self.add_module(self.name, kind(inputs, width, batch_first=True))
        self.head = nn.Linear(width, outputs)

    def forward(self, sequences: Tensor) -> Tensor:
        states, _ = self.get_submodule(self.name)(sequences)
        answers: Tensor = self.head(states[:, -1])
        return answers
