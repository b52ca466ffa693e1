"""The recurrences of RNN, LSTM and GRU in ordinary operations, with each product recorded as one use."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

from kfac_layers.recorder import Recorder
from kfac_layers.use import Columns, Reader, bias_columns

type State = tuple[Tensor, ...]  # (h,), or (h, c)
type Step = Callable[[State], State]


@dataclass(frozen=True)
class Weights:
    """Those of one layer in one direction."""

    input: Tensor
    hidden: Tensor
    input_bias: Tensor | None = None
    hidden_bias: Tensor | None = None
    projection: Tensor | None = None


@dataclass(frozen=True)
class Sequences:
    """The shape of a batch of sequences that all start at time 0. Its tensors are (time, examples, features)."""

    recorder: Recorder
    steps: int
    examples: int
    live: Tensor | None = None  # (time, examples); False after the end of a packed sequence

    @cached_property
    def _live_rows(self) -> Tensor | None:
        return None if self.live is None else self.live.flatten().nonzero()[:, 0]

    def pad(self, rows: Tensor) -> Tensor:
        """From the rows of a packed or flattened batch."""
        if self._live_rows is not None:
            rows = rows.new_zeros(self.steps * self.examples, rows.shape[1]).index_copy(0, self._live_rows, rows)
        return torch.unflatten(rows, 0, (self.steps, self.examples))

    def pack(self, padded: Tensor) -> Tensor:
        rows = padded.flatten(0, 1)
        return rows if self._live_rows is None else rows.index_select(0, self._live_rows)

    def reverse(self, padded: Tensor) -> Tensor:
        """Turn each sequence round within its own length."""
        if self.live is None:
            return padded.flip(0)
        time = torch.arange(self.steps, device=padded.device)[:, None]
        source = torch.where(self.live, self.live.sum(0) - 1 - time, time)
        return padded.gather(0, source[..., None].expand_as(padded))

    def scan(self, step: Step, state: State) -> tuple[Tensor, State]:
        """Every h, and the state at the end of each sequence."""
        outputs = []
        for time in range(self.steps):
            previous, state = state, step(state)
            if self.live is not None:
                running = self.live[time, :, None]
                state = tuple(torch.where(running, new, old) for new, old in zip(state, previous, strict=True))
            outputs.append(state[0])
        return torch.stack(outputs), state

    def record(self, z: Tensor, columns: Sequence[Columns]) -> Sequence[Tensor]:
        """Record `z`, of shape (time * examples, outputs), and return its time steps."""
        if not z.requires_grad and self.recorder.wants(*(part.weight for part in columns)):
            z = z.detach().requires_grad_()
        shape, live = (1, self.steps, self.examples), None if self.live is None else self.live.T
        z = self.recorder.use("recurrent", z, lambda z: z.unflatten(0, shape).transpose(1, 2), columns, live=live)
        return z.chunk(self.steps)

    def product(self, weight: Tensor, offset: Tensor, *others: Columns) -> Callable[[Tensor], Tensor]:
        """Return the function `v -> offset[t] + weight @ v`, to be called once for each time step, in order.

        `others` describe the offset. It is known in advance and shares its gradient with the sum,
        so one use covers the whole sequence.
        """
        history: list[Tensor] = []
        inputs = cache(lambda: torch.stack(history, dim=1))
        offsets = self.record(offset, [_matrix(weight, lambda examples: inputs()[None, examples]), *others])
        transposed = weight.to(offset.dtype).T

        def multiply(vectors: Tensor) -> Tensor:
            history.append(vectors.detach())
            return torch.addmm(offsets[len(history) - 1], vectors, transposed)

        return multiply

    def repeat(self, vector: Tensor) -> Tensor:
        return vector.expand(self.steps * self.examples, -1)


type Recurrence = Callable[[Sequences, Tensor, Weights], Step]
"""Given a layer's whole input, returns the function that advances its state by one time step."""


def elman(activation: Callable[[Tensor], Tensor], sequences: Sequences, x: Tensor, weights: Weights) -> Step:
    gates = _summed_gates(sequences, x, weights)
    return lambda state: (activation(gates(state[0])),)


def lstm(sequences: Sequences, x: Tensor, weights: Weights) -> Step:
    gates, project = _summed_gates(sequences, x, weights), None
    if weights.projection is not None:
        project = sequences.product(weights.projection, sequences.repeat(x.new_zeros(len(weights.projection))))

    def step(state: State) -> State:
        write, keep, candidate, show = gates(state[0]).chunk(4, dim=1)
        c = torch.addcmul(keep.sigmoid() * state[1], write.sigmoid(), candidate.tanh())
        h = show.sigmoid() * c.tanh()
        return project(h) if project else h, c

    return step


def gru(sequences: Sequences, x: Tensor, weights: Weights) -> Step:
    """The reset gate scales the hidden side alone, so the two sides have different gradients and a block each."""
    projected = F.linear(x.flatten(0, 1), weights.input, weights.input_bias)
    from_input = iter(sequences.record(projected, [_input_matrix(weights.input, x), bias_columns(weights.input_bias)]))
    bias = projected.new_zeros(len(weights.hidden)) if weights.hidden_bias is None else weights.hidden_bias
    from_hidden = sequences.product(weights.hidden, sequences.repeat(bias), bias_columns(weights.hidden_bias))
    sizes = [2 * weights.hidden.shape[1], weights.hidden.shape[1]]

    def step(state: State) -> State:
        (x_gates, x_new), (h_gates, h_new) = next(from_input).split(sizes, 1), from_hidden(state[0]).split(sizes, 1)
        reset, keep = (x_gates + h_gates).sigmoid().chunk(2, dim=1)
        new = torch.addcmul(x_new, reset, h_new).tanh()
        return (torch.addcmul(new, keep, state[0] - new),)

    return step


def _summed_gates(sequences: Sequences, x: Tensor, weights: Weights) -> Callable[[Tensor], Tensor]:
    """Both matrices and both biases feed the same sum, and form one block over [h, x, 1, 1]."""
    biases = [bias for bias in (weights.input_bias, weights.hidden_bias) if bias is not None]
    projected = F.linear(x.flatten(0, 1), weights.input, sum(biases[1:], biases[0]) if biases else None)
    return sequences.product(weights.hidden, projected, _input_matrix(weights.input, x), *map(bias_columns, biases))


def _input_matrix(weight: Tensor, x: Tensor) -> Columns:
    inputs = x.detach().transpose(0, 1)
    return _matrix(weight, lambda examples: inputs[None, examples])


def _matrix(weight: Tensor, read: Reader) -> Columns:
    return Columns(weight, lambda weight: weight[None], read)
