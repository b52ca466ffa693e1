"""Matrix products with a parameter: `nn.Linear`, `F.linear`, `x @ W`, `W @ x`, `einsum`, and GPT-2's `addmm`."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from kfac_layers.recorder import Call, Recorder, adapter
from kfac_layers.use import Columns, bias_columns

type Arrange = Callable[[Tensor], Tensor]


def examples_first(recorder: Recorder, input: Tensor) -> Arrange:
    """How to see tensors with this input's leading axes as (examples, *positions, features).

    The first axis holds the examples, unless attention or a recurrent module has shown it to be time.
    """
    leading = input.shape[:-1] or (1,)
    if leading in recorder.time_first:
        return lambda tensor: tensor.reshape(*leading, -1).transpose(0, 1)
    return lambda tensor: tensor if tensor.shape[:-1] == leading else tensor.reshape(*leading, -1)


def record_linear(
    recorder: Recorder,
    output: Tensor,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    arrange: Arrange | None = None,
) -> Tensor:
    """Record `output = input @ weight.T + bias`. `arrange` replaces `examples_first`."""
    if not recorder.wants(weight, bias) or weight.ndim > 2 or input.is_nested or input.layout != torch.strided:
        return output
    if not input.numel():
        return output
    rows, width = arrange or examples_first(recorder, input), len(weight) if weight.ndim == 2 else 1
    # Autocast multiplies a copy, which leaves the model free to overwrite the input itself.
    inputs = rows(input.detach().to(output.dtype))
    columns = [Columns(weight, lambda weight: weight.view(1, width, -1), lambda examples: inputs[None, examples])]
    if bias is not None and bias.numel() == width and (bias.ndim == 0 or bias.shape[-1] == width):
        columns.append(bias_columns(bias))
    return recorder.use("linear", output, lambda z: rows(z)[None], columns)


@adapter("linear", F.linear)
def linear(recorder: Recorder, call: Call, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return record_linear(recorder, call(input, weight, bias), input, weight, bias)


@adapter("matmul", torch.matmul, torch.mm, Tensor.matmul, Tensor.mm, Tensor.__matmul__)
def matmul(recorder: Recorder, call: Call, *args: Tensor, **options: Any) -> Tensor:
    output: Tensor = call(*args, **options)
    left, right = _operands(args, options, "input", "other", "mat2")
    # A weight times itself is a penalty, such as one on orthogonality, and no layer.
    if not recorder.wants(left, right) or _storage_owner(left) is _storage_owner(right):
        return output
    if right.ndim <= 2 and recorder.wants(right):
        output = record_linear(recorder, output, left, right.t(), None)
    if left.ndim == 1:
        return record_linear(recorder, output, right if right.ndim == 1 else right.mT, left, None)
    return record_linear(recorder, output, right, left, None, partial(_features_last, -2))


@adapter("addmm", torch.addmm, Tensor.addmm)
def addmm(recorder: Recorder, call: Call, *args: Tensor, **options: Any) -> Tensor:
    output: Tensor = call(*args, **options)
    operands = _operands(args, options, "input", "mat1", "mat2")
    if len(operands) != 3 or options.get("alpha", 1) != 1 or options.get("beta", 1) != 1:
        return output
    bias, input, weight = operands
    return record_linear(recorder, output, input, weight.t(), bias)


@adapter("einsum", torch.einsum)
def einsum(recorder: Recorder, call: Call, equation: Any, *operands: Any) -> Tensor:
    """Only a matrix applied along one axis of one other operand, as in `"bit,oi->bot"`."""
    output: Tensor = call(equation, *operands)
    if (
        not isinstance(equation, str)
        or len(operands) != 2
        or _storage_owner(operands[0]) is _storage_owner(operands[1])
    ):
        return output
    left, _, result = equation.replace(" ", "").partition("->")
    sides = list(zip(left.split(","), operands, strict=True))
    for (matrix, weight), (axes, input) in (sides, sides[::-1]):
        if len(matrix) != 2 or not recorder.wants(weight):
            continue
        new, summed = matrix[0], matrix[1]
        if new not in result:
            new, summed, weight = summed, new, weight.t()
        once = axes.count(summed) == 1 and new not in axes
        if once and axes.replace(summed, new) == result:
            before, after = axes.split(summed)
            axis = -1 - len(after) if "." in before else len(before)
            if input.shape[axis] == weight.shape[1]:
                output = record_linear(recorder, output, input, weight, None, partial(_features_last, axis))
    return output


def _features_last(axis: int, tensor: Tensor) -> Tensor:
    return tensor.movedim(axis, -1) if tensor.ndim > 1 else tensor[None]


def _operands(args: tuple[Any, ...], options: dict[str, Any], *names: str) -> list[Tensor]:
    return [value for value in (*args, *map(options.get, names)) if isinstance(value, Tensor)]


def _storage_owner(tensor: Tensor) -> Tensor:
    return tensor if tensor._base is None else tensor._base
