"""Experiments on a model that leave no trace in it."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from kfac_family.core.part import Need
from kfac_family.core.vectors import Vector
from kfac_family.objective.batch import Batch, Closures
from kfac_family.objective.model import WrappedModel


@contextmanager
def undoing(model: nn.Module) -> Iterator[Vector]:
    """A block after which weights, buffers, gradients and random streams are as before, even if it raises.

    Inside it the model starts with no gradients. It yields the parameters, under the names that vectors use.
    """
    wrapped = WrappedModel(model)
    wrapped.include(model.parameters())
    if not (parameters := tuple(wrapped.parameters.values())):
        yield {}
        return
    weights = [parameter.detach().clone() for parameter in parameters]
    restore_buffers, rewind, gradients = wrapped.buffers.save(), wrapped.save_randomness(), wrapped.take_gradients()
    # The values do come back, so graphs that were built on them, the caller's too, must stay valid.
    with torch.autograd.grad_mode._unsafe_preserve_version_counter((*parameters, *model.buffers())):
        try:
            yield dict(wrapped.parameters)
        finally:
            for parameter, weight in zip(parameters, weights, strict=True):
                parameter.data.copy_(weight)
            restore_buffers()
            rewind()
            wrapped.take_gradients()
            wrapped.put_gradients(gradients)
            torch.clear_autocast_cache()


def loss_and_gradient(model: nn.Module, closures: Closures) -> tuple[torch.Tensor, Vector]:
    """The loss of one batch, with its chunks weighed as in a step, and its gradient by parameter name.

    Parameters that are frozen, or that the loss does not reach, are left out. The model is left as it is.
    """
    with undoing(model):
        wrapped = WrappedModel.whole(model)
        loss = Batch(wrapped, closures, Need.REPLAY).differentiate((), lambda evaluation, accumulator: None)
        if loss is None:
            raise ValueError("The closure must return the loss.")
        return torch.as_tensor(loss), wrapped.take_gradients()
