"""Dense linear algebra and plain autograd, against which the optimizers are checked."""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import nn

TOLERANCE = {torch.float64: 1e-9, torch.float32: 5e-4}


def error(actual, expected):
    """The relative error in the Frobenius norm."""
    return float((actual.detach().to(expected) - expected.detach()).norm() / expected.detach().norm())


def mlp(*widths, activation=nn.Tanh):
    layers = [module for pair in pairwise(widths) for module in (nn.Linear(*pair), activation())]
    return nn.Sequential(*layers[:-1]).double()


def classification(examples=16, widths=(4, 5, 3), device="cpu", dtype=torch.float64):
    """A small network, inputs and labels."""
    x, y = torch.randn(examples, widths[0]), torch.randint(widths[-1], (examples,))
    return mlp(*widths).to(device, dtype), x.to(device, dtype), y.to(device)


def cross_entropy(model, x, y):
    return lambda: F.cross_entropy(model(x), y)


def flatten(tensors):
    return torch.cat([tensor.flatten() for tensor in tensors])


def trainable(model):
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


def weights(model):
    return flatten(trainable(model)).detach()


def set_weights(model, flat):
    parameters = trainable(model)
    for parameter, piece in zip(parameters, flat.split([p.numel() for p in parameters]), strict=True):
        parameter.detach().copy_(piece.view_as(parameter))


def identity_like(tensor):
    return torch.eye(len(tensor), dtype=tensor.dtype, device=tensor.device)


def jacobian(values, inputs, create_graph=False):
    """One backward pass for each entry of `values`."""
    options = {"retain_graph": True, "create_graph": create_graph, "materialize_grads": True}
    return torch.stack([flatten(torch.autograd.grad(value, inputs, **options)) for value in values.flatten()])


def gradient(model, loss):
    return jacobian(loss, trainable(model))[0]


def hessian(loss, inputs):
    return jacobian(jacobian(loss, inputs, create_graph=True), inputs)


def output_hessian(outputs, loss_of):
    outputs = outputs.detach().requires_grad_()
    return hessian(loss_of(outputs), [outputs])


def gauss_newton(model, outputs, loss_of):
    """J' H J, where H is the Hessian of `loss_of` at the outputs."""
    j = jacobian(outputs, trainable(model))
    return j.T @ output_hessian(outputs, loss_of) @ j


def damped(matrix, damping):
    return matrix + damping * identity_like(matrix)


def in_blocks(matrix, width):
    """Without the entries outside its diagonal blocks."""
    block = torch.arange(matrix.shape[-1], device=matrix.device) // width
    return matrix * (block[:, None] == block)


def split_for(matrix, max_width):
    """In the fewest nearly equal blocks that hold no more numbers than a matrix of `max_width`."""
    count = -(-len(matrix) // max(1, max_width**2 // len(matrix)))
    return in_blocks(matrix, -(-len(matrix) // count))


def update_of(opt, model, *args, **kwargs):
    """By how much one step moves the weights."""
    before = weights(model)
    opt.step(*args, **kwargs)
    return weights(model) - before


def dense_inverse(opt, model):
    """The matrix that the optimizer's preconditioner applies, over the flattened parameters."""
    named = {name: p for name, p in model.named_parameters() if p.requires_grad}
    columns = []
    for unit in identity_like(weights(model)):
        pieces = unit.split([p.numel() for p in named.values()])
        vector = {name: piece.view_as(p) for (name, p), piece in zip(named.items(), pieces, strict=True)}
        columns.append(flatten(opt.preconditioner.apply(vector).values()))
    return torch.stack(columns, dim=1)


def layers_of(model):
    return [module for module in model.modules() if isinstance(module, nn.Linear | nn.Conv2d)]


def matrix_of(weight, bias):
    return torch.cat([weight.flatten(1), bias[:, None]], dim=1)


def gradient_matrix(layer, loss):
    return matrix_of(*torch.autograd.grad(loss, [layer.weight, layer.bias], retain_graph=True))


def flat_of(matrices):
    """From each layer's [W, b] to the order of `model.parameters()`."""
    return flatten(part for matrix in matrices for part in (matrix[:, :-1], matrix[:, -1]))


def with_ones(rows):
    return F.pad(rows.detach(), (0, 1), value=1.0)


def as_rows(layer, z):
    """A layer's outputs, or their gradient, as (examples, positions, width)."""
    return z.flatten(2).mT if isinstance(layer, nn.Conv2d) else z.reshape(len(z), -1, z.shape[-1])


def traced(model, x):
    """The model's outputs, and for each layer its rows `a`, (examples, positions, width), and its output z."""
    seen = {}

    def keep(layer, inputs, z):
        (a,) = inputs
        if isinstance(layer, nn.Conv2d):
            a = F.unfold(a, layer.kernel_size, layer.dilation, layer.padding, layer.stride)
        seen[layer] = with_ones(as_rows(layer, a)), z

    handles = [layer.register_forward_hook(keep) for layer in layers_of(model)]
    outputs = model(x)
    for handle in handles:
        handle.remove()
    return outputs, seen


def second_moment(rows):
    """avg(x x') over all leading axes."""
    rows = rows.flatten(0, -2)
    return rows.T @ rows / len(rows)


def exact_probes(outputs, loss_of, z):
    """The gradients at z of each column of a square root of the loss's Hessian, as (columns, *z.shape)."""
    values, basis = torch.linalg.eigh(output_hessian(outputs, loss_of))
    return ((basis * values.clamp(min=0).sqrt()).T @ jacobian(outputs, [z])).view(-1, *z.shape)


def kfac_factors(model, x, loss_of):
    """For each layer, A = avg(a a') and the exact G, summed over positions, so that its block is A ⊗ G."""
    outputs, seen = traced(model, x)
    factors = []
    for layer, (a, z) in seen.items():
        g = torch.stack([as_rows(layer, probe) for probe in exact_probes(outputs, loss_of, z)])
        padding, g = g.abs().amax((0, 3)) < 1e-7, g.flatten(0, 2)
        factors.append((second_moment(a[~padding]), g.T @ g))
    return factors


def trace_ratio(a, g, damping):
    """The two factors after factored damping."""
    pi = ((a.trace() / len(a)) / (g.trace() / len(g))).sqrt()
    return damped(a, pi * damping**0.5), damped(g, damping**0.5 / pi)


def kronecker_solve(a, g, matrix):
    """(A ⊗ G)^-1 on a gradient, through the dense product."""
    return torch.linalg.solve(torch.kron(g.contiguous(), a.contiguous()), matrix.flatten()).view_as(matrix)


def bfgs(h, s, y):
    left = identity_like(h) - torch.outer(s, y) / (s @ y)
    return left @ h @ left.T + torch.outer(s, s) / (s @ y)


def powell(h, s, y, floor=0.2):
    """The first stage of double damping: the new s."""
    h_y = h @ y
    theta = (1 - floor) * (y @ h_y) / (y @ h_y - s @ y) if s @ y < floor * (y @ h_y) else 1.0
    return theta * s + (1 - theta) * h_y


def double_damping(h, s, y, floor):
    s = powell(h, s, y)
    ratio = (s @ y) / (s @ s)
    theta = (1 - floor) / (1 - ratio) if ratio < floor else 1.0
    return s, theta * y + (1 - theta) * s


def newton_step(model, x, loss_of, damping, decay=0.0):
    """The objective's gradient, its Gauss-Newton matrix, and the damped Newton step."""
    slope = gradient(model, loss_of(model(x))) + decay * weights(model)
    curvature = damped(gauss_newton(model, model(x), loss_of), decay)
    return slope, curvature, -torch.linalg.solve(damped(curvature, damping), slope)
