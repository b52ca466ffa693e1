"""`nn.RNN`, `nn.LSTM`, `nn.GRU` and their cells. A row is one time step of one sequence.

The fused kernels hide the gradients of the gates, so an evaluation that records these weights unrolls the
recurrence on the same parameters. Every other evaluation keeps the kernel.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from kfac_layers.adapters.unrolled import Recurrence, Sequences, State, Weights, elman, gru, lstm
from kfac_layers.recorder import Call, Recorder, adapter

TANH, RELU = partial(elman, torch.tanh), partial(elman, torch.relu)
CELLS: dict[Call, Recurrence] = {
    torch.rnn_tanh_cell: TANH,
    torch.rnn_relu_cell: RELU,
    torch.lstm_cell: lstm,
    torch.gru_cell: gru,
}
STACKS: dict[Call, Recurrence] = {torch.rnn_tanh: TANH, torch.rnn_relu: RELU, torch.lstm: lstm, torch.gru: gru}


@adapter("recurrent-cell", *CELLS)
def cell(recorder: Recorder, call: Call, *args: Any, **options: Any) -> Any:
    fused = partial(call, *args, **options)
    if options or not recorder.wants(*args[2:]):
        return fused()
    input, state, *weights = args

    def unroll() -> State:
        return CELLS[call](Sequences(recorder, 1, len(input)), input[None], Weights(*weights))(_as_tuple(state))

    result = _in_place_of(fused, unroll, input.device)
    return result[0] if isinstance(state, Tensor) else result


@adapter("recurrent", *STACKS)
def stack(recorder: Recorder, call: Call, *args: Any, **options: Any) -> Any:
    fused = partial(call, *args, **options)
    if options:
        return fused()
    if isinstance(args[3], bool):
        input, state, parameters, biased, layers, dropout, training, _, batch_first = args
        batch_sizes = None
        if not batch_first:
            recorder.time_first.add(input.shape[:2])
    else:
        input, batch_sizes, state, parameters, biased, layers, dropout, training, _ = args
    if not recorder.wants(*parameters) or not input.numel():
        return fused()
    dropout = dropout if training and layers > 1 else 0.0
    starts = list(zip(*_as_tuple(state), strict=True))
    run = partial(_run_layers, STACKS[call], _grouped(parameters, len(starts), biased), starts, layers, dropout)

    def unroll() -> State:
        if batch_sizes is not None:
            live = torch.arange(len(starts[0][0]), device="cpu") < batch_sizes[:, None]
            return run(Sequences(recorder, len(live), live.shape[1], live.to(input.device)), input)
        x = input.transpose(0, 1) if batch_first else input
        sequences = Sequences(recorder, x.shape[0], x.shape[1])
        rows, *ends = run(sequences, sequences.pack(x))
        return sequences.pad(rows).transpose(0, 1) if batch_first else sequences.pad(rows), *ends

    return _in_place_of(fused, unroll, input.device)


def _run_layers(
    recurrence: Recurrence,
    weights: Sequence[Weights],
    starts: Sequence[State],
    layers: int,
    dropout: float,
    sequences: Sequences,
    rows: Tensor,
) -> State:
    """The last layer's output as packed rows, then the final states."""
    directions, ends = len(weights) // layers, []
    for layer in range(layers):
        # Dropout on the packed rows draws the same mask as PyTorch's own CPU kernels.
        x, outputs = sequences.pad(F.dropout(rows, dropout) if layer else rows), []
        for backwards in range(directions):
            index = layer * directions + backwards
            step = recurrence(sequences, sequences.reverse(x) if backwards else x, weights[index])
            h, end = sequences.scan(step, starts[index])
            outputs.append(sequences.reverse(h) if backwards else h)
            ends.append(end)
        rows = sequences.pack(torch.cat(outputs, dim=2) if directions > 1 else outputs[0])
    return rows, *map(torch.stack, zip(*ends, strict=True))


def _in_place_of(fused: Callable[[], Any], unroll: Callable[[], State], device: torch.device) -> State:
    """Unroll. Under autocast only the kernel knows the types of its results, so there it runs as well."""
    if not torch.is_autocast_enabled(device.type):
        return unroll()
    with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type):
        types = [result.dtype for result in _as_tuple(fused())]
    return tuple(result.to(dtype) for result, dtype in zip(unroll(), types, strict=True))


def _grouped(parameters: Sequence[Tensor], count: int, biased: bool) -> list[Weights]:
    size = len(parameters) // count
    groups = [parameters[start : start + size] for start in range(0, len(parameters), size)]
    return [Weights(*group) if biased else Weights(group[0], group[1], None, None, *group[2:]) for group in groups]


def _as_tuple(state: Tensor | Sequence[Tensor]) -> State:
    return (state,) if isinstance(state, Tensor) else tuple(state)
