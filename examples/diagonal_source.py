"""A new source: K-FAC from only the diagonal of the loss's Hessian at the outputs."""

import torch
import torch.nn.functional as F
from torch import nn

import kfac_family as kf


class DiagonalHessian(kf.Fisher):
    """One backward pass for each output. The examples must not interact, as they do under BatchNorm."""

    def measure(self, evaluation, targets, accumulator, uniform):
        if targets.wholes:  # parameters of no layer keep K-FAC's probes
            super().measure(evaluation, kf.Targets([], targets.wholes), accumulator, uniform)
        for block, sample in targets.layers:
            block.add_inputs(accumulator, sample, sample.inputs())
        for hessian in evaluation.terms.hessians():
            roots = hessian.diagonal().sqrt()  # (examples, outputs)
            for unit in torch.eye(roots.shape[-1]).to(roots):
                gradients, _ = evaluation.pull_back([(hessian.outputs, roots * unit)], evaluation.uses)
                for block, sample in targets.layers:
                    block.add_outputs(accumulator, sample, sample.inputs(), sample.outputs(gradients))


def diagonal_kfac(model, **settings):
    return kf.KFAC(model, **settings).replace(source=DiagonalHessian())


if __name__ == "__main__":
    torch.manual_seed(0)
    x = torch.randn(256, 4)
    model = nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, 4))
    opt = diagonal_kfac(model)
    losses = [opt.step(lambda: F.cross_entropy(model(x), x.argmax(1))) for _ in range(30)]
    print(f"{opt.summary()}\nloss {losses[0]:.4f} -> {losses[-1]:.4f}")
