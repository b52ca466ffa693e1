"""The loss functions of torch whose curvature is known in closed form, and the names of the others."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn._reduction import legacy_get_string

from kfac_layers.graph import edge_of, notes_on, shape_of
from kfac_layers.outputs import Outputs, precise
from kfac_layers.recorder import Call, Recorder, adapter, tap
from kfac_layers.terms.curvature import Recognised
from kfac_layers.terms.hessians import Categorical, Elementwise, OutputHessian
from kfac_layers.terms.summands import FUNCTION

# Autograd supplies the curvature of these.
OTHERS = [F.kl_div, *(function for name, function in vars(F).items() if name.endswith("_loss"))]


def _record(
    recorder: Recorder,
    call: Call,
    result: Tensor,
    options: dict[str, Any],
    summands: Callable[[], Tensor | float],
    hessian: Callable[[Tensor], OutputHessian],
) -> Tensor:
    reduction = options["reduction"]
    if options["size_average"] is not None or options["reduce"] is not None:
        reduction = legacy_get_string(options["size_average"], options["reduce"], emit_warning=False)
    result, edge = tap(result)
    value = precise(result).clone()
    divisor = summands if reduction == "mean" else lambda: 1.0
    can_mask = reduction == "none" or options.get("weight") is not None or "ignore_index" in options
    recorder.terms.append(Recognised(call.__name__, edge[:2], divisor, hessian, value, can_mask))
    return result


def _times(weight: Tensor, factor: Tensor | None) -> Tensor:
    return weight if factor is None else weight * factor.detach()


@adapter("squared-error", F.mse_loss)
def squared_error(recorder: Recorder, call: Call, input: Tensor, target: Tensor, **options: Any) -> Tensor:
    result: Tensor = call(input, target, **options)
    if not result.requires_grad:
        return result
    residual = input
    if target.requires_grad or input.shape != target.shape:  # the model may stand on either side, or on both
        residual = input - target
        result = call(residual, torch.zeros_like(residual), **options)
    scale, outputs = options.get("weight"), Outputs.by_example(edge_of(residual))
    return _record(
        recorder,
        call,
        result,
        options,
        lambda: residual.numel() if scale is None else scale.sum(),
        lambda weight: Elementwise(outputs, _times(weight, scale), 2.0),
    )


@adapter("bernoulli", F.binary_cross_entropy_with_logits, F.binary_cross_entropy)
def bernoulli(recorder: Recorder, call: Call, input: Tensor, target: Tensor, **options: Any) -> Tensor:
    result: Tensor = call(input, target, **options)
    if not input.requires_grad or target.requires_grad:
        return _named(call, result)
    outputs = Outputs.by_example(edge_of(input))

    def hessian(weight: Tensor) -> OutputHessian:
        weight = _times(weight, options["weight"])
        if call is F.binary_cross_entropy:
            # Pulled back through a sigmoid, 1 / (p (1 - p)) becomes the Hessian on the logits.
            p = precise(input)
            link = p * (1 - p)
            return Elementwise(outputs, weight, 1 / link.clamp(min=1e-12), p, link)
        if options["pos_weight"] is not None:
            weight = weight * (1 + (options["pos_weight"] - 1) * precise(target))
        p = precise(input).sigmoid()
        return Elementwise(outputs, weight, p * (1 - p), p)

    return _record(recorder, call, result, options, input.numel, hessian)


@adapter("categorical", F.cross_entropy, F.nll_loss)
def categorical(recorder: Recorder, call: Call, input: Tensor, target: Tensor, **options: Any) -> Tensor:
    """Log-probabilities are logits of the same distribution, so one Hessian serves both functions."""
    result: Tensor = call(input, target, **options)
    if not input.requires_grad or target.requires_grad:
        return _named(call, result)
    outputs, logits = Outputs.along(edge_of(input), min(1, input.ndim - 1)), input.detach()
    if call is F.nll_loss and not _is_normalised(outputs.arrange(logits)):
        return _named(call, result)
    recorder.overwrites.watch([input], [logits], lambda logits: setattr(logits, "data", logits.clone()))
    shape, soft = outputs.shape, target.is_floating_point()
    smoothing = options.get("label_smoothing", 0.0)

    classes = None if options["weight"] is None else precise(options["weight"])
    working = torch.promote_types(input.dtype, torch.float32)

    def kept() -> Tensor:
        return torch.ne(target, options["ignore_index"])

    def label_weights() -> Tensor:
        if soft:
            return _times(outputs.arrange(precise(target)), classes).sum(-1)
        return kept().to(working) if classes is None else classes[(target * kept()).long()] * kept()

    def hessian(weight: Tensor) -> OutputHessian:
        mass = label_weights()
        if smoothing:
            smoothed = (1 if classes is None else classes.mean()) * (1 if soft else kept().to(working))
            mass = (1 - smoothing) * mass + smoothing * smoothed
        # The weight of an ignored label is 0 / 0 where every label is ignored.
        mass = torch.where(mass == 0, 0.0, weight * mass).reshape(*shape[:-1], 1)
        return Categorical(outputs, precise(outputs.arrange(logits)).softmax(-1), mass, call is F.nll_loss)

    def summands() -> Tensor | float:
        return shape[:-1].numel() if soft else label_weights().sum()

    return _record(recorder, call, result, options, summands, hessian)


@adapter("other-losses", *(function for function in OTHERS if function not in (F.mse_loss, F.nll_loss)))
def other(recorder: Recorder, call: Call, *args: Any, **options: Any) -> Tensor:
    return _named(call, call(*args, **options))


def _named(call: Call, result: Tensor) -> Tensor:
    """Leave the function's name for `summary()`, also on the sum if the result is a multiple of one."""
    node = result.grad_fn
    while node is not None:
        notes_on(node)[FUNCTION] = call.__name__
        child = next(iter(node.next_functions), (None, 0))
        node = child[0] if child[0] is not None and not shape_of(child) else None
    return result


def _is_normalised(rows: Tensor) -> bool:
    return not (precise(rows).logsumexp(-1).abs() > torch.finfo(rows.dtype).eps ** 0.5).any()
