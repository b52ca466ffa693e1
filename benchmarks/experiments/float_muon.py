"""Muon as a rival on any processor. torch's takes no convolutions, and iterates in bfloat16, which is 30 times
slower than float32 on a CPU without instructions for it."""

import torch
from torch import nn


def orthogonalised(matrix):
    """The five Newton-Schulz iterations of `torch.optim.Muon`."""
    if len(matrix) > len(matrix.T):
        return orthogonalised(matrix.T).T
    matrix = matrix / matrix.norm().clamp(min=1e-7)
    for _ in range(5):
        gram = matrix @ matrix.T
        matrix = torch.addmm(matrix, torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315), matrix, beta=3.4445)
    return matrix


class Muon(torch.optim.Optimizer):
    """`torch.optim.Muon(adjust_lr_fn="match_rms_adamw")` for hidden matrices and kernels, and AdamW at the same rate
    for embeddings, the last layer and vectors. There is no weight decay."""

    def __init__(self, model, lr=1e-3, momentum=0.95):
        layers = [each for each in model.modules() if isinstance(each, nn.Linear | nn.Conv1d | nn.Conv2d)]
        hidden = [layer.weight for layer in layers[:-1]]
        hidden += [each.in_proj_weight for each in model.modules() if isinstance(each, nn.MultiheadAttention)]
        others = [weight for weight in model.parameters() if all(weight is not each for each in hidden)]
        self.adamw = torch.optim.AdamW(others, lr, weight_decay=0.0, fused=True)
        super().__init__([{"params": hidden, "momentum": momentum}, *self.adamw.param_groups], {"lr": lr})

    @torch.no_grad()
    def step(self):
        group = self.param_groups[0]
        for weight in group["params"]:
            if not (state := self.state[weight]):
                state["average"] = torch.zeros_like(weight)
            state["average"].lerp_(weight.grad, 1 - group["momentum"])
            update = orthogonalised(weight.grad.lerp(state["average"], group["momentum"]).flatten(1))
            weight.sub_(update.reshape_as(weight), alpha=group["lr"] * 0.2 * max(update.shape) ** 0.5)
        self.adamw.step()
