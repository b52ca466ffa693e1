"""Convolutions in one to three dimensions, plain and transposed. A row is the patch under one output position.

Reflect, replicate and circular padding need nothing here: the modules pad before they call the convolution.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from kfac_layers.recorder import Call, Recorder, adapter
from kfac_layers.use import Columns, bias_columns

type PerAxis = int | Sequence[int]


@dataclass(frozen=True)
class Axis:
    """One spatial axis of a canvas of zeros: where the input is laid on it, and how the kernel slides over it."""

    size: int  # of the input
    kernel: int
    positions: int
    dilation: int
    margin: int  # zeros before the first input
    spacing: int = 1  # between inputs
    start: int = 0  # of the first patch
    stride: int = 1  # between patches

    @property
    def filled(self) -> slice:
        return slice(self.margin, self.margin + (self.size - 1) * self.spacing + 1, self.spacing)

    @property
    def covered(self) -> slice:
        return slice(
            self.start, self.start + (self.positions - 1) * self.stride + (self.kernel - 1) * self.dilation + 1
        )


def patches(images: Tensor, axes: Sequence[Axis]) -> Tensor:
    """See (groups, examples, *space, channels) as (groups, examples, *positions, *kernel, channels).

    With the channels innermost, a row of the kernel is one run of memory, which copies fastest.
    """
    lengths = [max(axis.filled.stop, axis.covered.stop) for axis in axes]
    canvas = images.new_zeros(*images.shape[:2], *lengths, images.shape[-1])
    canvas[:, :, *(axis.filled for axis in axes)] = images
    view = canvas[:, :, *(axis.covered for axis in axes)]
    for dim, axis in enumerate(axes, start=2):
        view = view.unfold(dim, (axis.kernel - 1) * axis.dilation + 1, axis.stride)[..., :: axis.dilation]
    return view.movedim(2 + len(axes), -1)


@adapter("conv", torch.conv1d, torch.conv2d, torch.conv3d)
def conv(
    recorder: Recorder,
    call: Call,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: PerAxis = 1,
    padding: PerAxis | str = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
) -> Tensor:
    output: Tensor = call(input, weight, bias, stride, padding, dilation, groups)
    if not recorder.wants(weight, bias):
        return output
    explicit = 0 if isinstance(padding, str) else padding
    axes = [
        # "same" puts the odd zero of an even kernel at the far end.
        Axis(size, kernel, positions, gap, gap * (kernel - 1) // 2 if padding == "same" else pad, stride=step)
        for size, kernel, positions, step, pad, gap in _by_axis(input, weight, output, stride, explicit, dilation)
    ]
    images = _by_group(input.detach().to(output.dtype), groups, len(axes))
    kernels = Columns(
        weight,
        lambda weight: weight.unflatten(0, (groups, -1)).movedim(2, -1),
        lambda examples: patches(images[:, examples], axes),
    )
    return _record(recorder, output, kernels, bias, groups, len(axes))


@adapter("conv-transpose", torch.conv_transpose1d, torch.conv_transpose2d, torch.conv_transpose3d)
def conv_transpose(
    recorder: Recorder,
    call: Call,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: PerAxis = 1,
    padding: PerAxis = 0,
    output_padding: PerAxis = 0,
    groups: int = 1,
    dilation: PerAxis = 1,
) -> Tensor:
    """A plain convolution of the input, spread out with zeros, by the mirrored kernel.

    No view can mirror the kernel, so the input and the output are mirrored instead.
    """
    output: Tensor = call(input, weight, bias, stride, padding, output_padding, groups, dilation)
    if not recorder.wants(weight, bias):
        return output
    geometry = _by_axis(input, weight, output, stride, padding, dilation, output_padding)
    axes = [
        Axis(size, kernel, positions, gap, gap * (kernel - 1) + extra, spacing=step, start=pad)
        for size, kernel, positions, step, pad, gap, extra in geometry
    ]
    images, space = _by_group(input.detach().to(output.dtype), groups, len(axes)), list(range(-len(axes), 0))
    kernels = Columns(
        weight,
        lambda weight: weight.unflatten(0, (groups, -1)).movedim(1, -1),
        lambda examples: patches(images[:, examples].flip([axis - 1 for axis in space]), axes),
    )
    return _record(recorder, output.flip(space), kernels, bias, groups, len(axes)).flip(space)


def _record(
    recorder: Recorder, output: Tensor, kernels: Columns, bias: Tensor | None, groups: int, dims: int
) -> Tensor:
    return recorder.use("conv", output, lambda z: _by_group(z, groups, dims), [kernels, bias_columns(bias, groups)])


def _by_group(images: Tensor, groups: int, dims: int) -> Tensor:
    """See ([examples], channels, *space) as (groups, examples, *space, channels of a group)."""
    batched = images if images.ndim == dims + 2 else images[None]
    return torch.unflatten(batched, 1, (groups, -1)).movedim((1, 2), (0, -1))


def _by_axis(input: Tensor, weight: Tensor, output: Tensor, *settings: PerAxis) -> list[tuple[int, ...]]:
    """For each spatial axis, the sizes of the three tensors and then the settings."""
    dims = weight.ndim - 2
    sizes = [tensor.shape[-dims:] for tensor in (input, weight, output)]
    values = [torch.as_tensor(setting, device="cpu").expand(dims).tolist() for setting in settings]
    return list(zip(*sizes, *values, strict=True))
