"""The split between the model and its loss, chosen by hand."""

from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function

from kfac_layers.graph import Graph, edge_of
from kfac_layers.recorder import Call, Recorder, adapter, tap
from kfac_layers.terms.curvature import Mark


def mark_loss(loss: Tensor, outputs: Tensor) -> Tensor:
    """Declare `loss` a function of `outputs`, in place of what the model returned, and return the loss to go on with.

    The Gauss-Newton matrix is then J' H J, where J is the Jacobian of `outputs`, and H is the Hessian of `loss` with
    respect to them without its negative eigenvalues. Outside an optimizer or operator the call does nothing.

        residuals = model(x).exp() - y
        loss = kf.mark_loss(residuals.square().mean(), residuals)
    """
    if has_torch_function((loss, outputs)):
        return handle_torch_function(mark_loss, (loss, outputs), loss, outputs)
    return loss


@adapter("marked", mark_loss)
def marked(recorder: Recorder, call: Call, loss: Tensor, outputs: Tensor) -> Tensor:
    if not loss.requires_grad:
        return loss
    if loss.numel() != 1 or not outputs.requires_grad:
        raise ValueError("mark_loss(loss, outputs) takes the scalar loss, then the outputs that it depends on.")
    loss, edge = tap(call(loss, outputs))  # an enclosing recorder needs the mark too
    origin = edge_of(outputs)
    graph = Graph(edge.node, end=origin[0])
    if origin[0] not in graph:
        raise ValueError("The loss given to mark_loss was not computed from the outputs given with it.")
    recorder.marks.append(Mark(edge[:2], origin, frozenset(graph.above([origin[0]]))))
    return loss
