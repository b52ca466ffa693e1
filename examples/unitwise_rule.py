"""A new rule: each output unit gets the whole Fisher block of its own weights, and no Kronecker product is assumed."""

import torch
import torch.nn.functional as F
from torch import nn

import kfac_family as kf


class Unitwise(kf.Rule, groupwise=True):
    """It keeps an (inputs, inputs) matrix for each output, so it suits narrow layers."""

    reads = frozenset({"probes"})
    sums_positions = True

    def measure_outputs(self, inputs, outputs):
        # Rows are (groups, examples, positions, width), so these are (groups, outputs, examples, inputs).
        gradients = ((g.mT @ a).transpose(1, 2) for a, g in zip(inputs, outputs, strict=True))
        return {"units": sum(each.mT @ each for each in gradients)}

    def factorise(self, moments, damping):
        units = moments["units"]
        return torch.linalg.inv(units + damping.total * torch.eye(units.shape[-1]).to(units))

    def apply(self, matrix):
        return (self.inverses @ matrix[..., None]).squeeze(-1)


def unitwise(model, **settings):
    return kf.KFAC(model, **settings).replace(rule=Unitwise())


if __name__ == "__main__":
    torch.manual_seed(0)
    x = torch.randn(256, 2, 8)
    model = nn.Sequential(nn.Conv1d(2, 4, 3), nn.Tanh(), nn.Flatten(), nn.Linear(24, 2))
    opt = unitwise(model)
    losses = [opt.step(lambda: F.mse_loss(model(x), x.mean(2))) for _ in range(30)]
    print(f"{opt.summary()}\nloss {losses[0]:.4f} -> {losses[-1]:.4f}")
