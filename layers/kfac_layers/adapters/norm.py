"""The scale and shift of a normalisation layer: for each channel, a linear map of [normalised input, 1].

The kernels do not return the normalised input, so it is computed again, for the examples that are read.
"""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from kfac_layers.adapters.linear import Arrange, examples_first
from kfac_layers.outputs import precise
from kfac_layers.recorder import Call, Recorder, adapter
from kfac_layers.use import Columns

type Normalise = Callable[[Tensor], Tensor]


@adapter("batch-norm", F.batch_norm)
def batch_norm(
    recorder: Recorder, call: Call, input: Tensor, mean: Tensor | None, variance: Tensor | None, **options: Any
) -> Tensor:
    output: Tensor = call(input, mean, variance, **options)
    if not _wanted(recorder, options):
        return output
    inputs = input.detach()
    statistics: Callable[[], Sequence[Tensor]] = _snapshot(mean, variance)
    if options["training"]:
        statistics = cache(lambda: torch.batch_norm_update_stats(precise(inputs), None, None, 0.0))
    return _channels_second(recorder, output, input, partial(_standardise, statistics, options["eps"]), options)


@adapter("instance-norm", F.instance_norm)
def instance_norm(recorder: Recorder, call: Call, input: Tensor, **options: Any) -> Tensor:
    output: Tensor = call(input, **options)
    if not _wanted(recorder, options):
        return output
    normalise: Normalise = partial(F.instance_norm, eps=options["eps"])
    if not options["use_input_stats"]:
        normalise = partial(_standardise, _snapshot(options["running_mean"], options["running_var"]), options["eps"])
    return _channels_second(recorder, output, input, normalise, options)


@adapter("group-norm", F.group_norm)
def group_norm(recorder: Recorder, call: Call, input: Tensor, groups: int, **options: Any) -> Tensor:
    output: Tensor = call(input, groups, **options)
    normalise = partial(torch.group_norm, num_groups=groups, eps=options["eps"])
    return _channels_second(recorder, output, input, normalise, options)


@adapter("layer-norm", F.layer_norm, F.rms_norm)
def layer_norm(recorder: Recorder, call: Call, input: Tensor, shape: Sequence[int], **options: Any) -> Tensor:
    output: Tensor = call(input, shape, **options)
    if not _wanted(recorder, options) or input.is_nested or not input.numel():
        return output
    rows = examples_first(recorder, input.detach().flatten(-len(shape)))

    def normalise(x: Tensor) -> Tensor:
        return call(x, x.shape[-1:], eps=options["eps"])  # type: ignore[no-any-return]

    inputs = rows(input.detach())
    return _record(recorder, output, lambda examples: normalise(precise(inputs[examples])), rows, options)


@adapter("scale", torch.mul, Tensor.mul, Tensor.__mul__)
def scale(recorder: Recorder, call: Call, *args: Any, **options: Any) -> Tensor:
    """A hand-written `weight * x` with one weight a channel, as in layer scale and the norms of Llama and T5."""
    output: Tensor = call(*args, **options)
    if len(args) != 2 or not all(isinstance(factor, Tensor) for factor in args) or not recorder.wants(*args):
        return output
    weight, input = args if recorder.wants(args[0]) else reversed(args)
    varying = [axis for axis in range(-weight.ndim, 0) if weight.shape[axis] > 1]
    if len(varying) != 1 or not weight.stride(varying[0]) or input.shape != output.shape:
        return output
    # A mask, a penalty or a reparametrisation has no axis of examples before the channels.
    if varying[0] == -input.ndim or _is_parameter(input):
        return output
    channels, inputs = varying[0], input.detach()
    rows = examples_first(recorder, input) if channels == -1 else lambda tensor: tensor.movedim(channels, -1)
    return _record(recorder, output, lambda examples: rows(inputs)[examples], rows, {"weight": weight})


def _record(
    recorder: Recorder, output: Tensor, read: Callable[[slice], Tensor], rows: Arrange, options: dict[str, Any]
) -> Tensor:
    """`read` and `rows` give (examples, *positions, channels)."""

    def by_channel(tensor: Tensor) -> Tensor:
        return tensor.movedim(-1, 0)[..., None]

    def column(parameter: Tensor) -> Tensor:
        return parameter.view(-1, 1, 1)

    scales = Columns(options["weight"], column, lambda examples: by_channel(read(examples)))
    return recorder.use("norm", output, lambda z: by_channel(rows(z)), [scales, Columns(options.get("bias"), column)])


def _channels_second(
    recorder: Recorder, output: Tensor, input: Tensor, normalise: Normalise, options: dict[str, Any]
) -> Tensor:
    inputs = input.detach()

    def read(examples: slice) -> Tensor:
        return normalise(precise(inputs[examples])).movedim(1, -1)

    return _record(recorder, output, read, lambda z: z.movedim(1, -1), options)


def _standardise(statistics: Callable[[], Sequence[Tensor]], eps: float, x: Tensor) -> Tensor:
    mean, variance = statistics()
    return F.batch_norm(x, mean, variance, eps=eps)


def _snapshot(*running: Tensor | None) -> Callable[[], Sequence[Tensor]]:
    """The running statistics as they are now: a later call in training mode would move them."""
    copies = [precise(statistic).clone() for statistic in running if statistic is not None]
    return lambda: copies


def _wanted(recorder: Recorder, options: dict[str, Any]) -> bool:
    return recorder.wants(options["weight"], options.get("bias"))


def _is_parameter(tensor: Tensor) -> bool:
    return isinstance(tensor, nn.Parameter) or isinstance(tensor._base, nn.Parameter)
