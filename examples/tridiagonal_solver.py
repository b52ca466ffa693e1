"""A new solver: block-tridiagonal K-FAC (Martens and Grosse, 2015, section 4.3), for a chain of dense layers.

The Fisher block between layers i and i + 1 is a Kronecker product too. With those blocks, the layers' gradients form
a Gaussian chain in which each is predicted from the next, and its precision matrix is block-tridiagonal.
"""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import nn

import kfac_family as kf


def cross(rows, others):
    left, right = (torch.cat(list(each), dim=1).flatten(1, 2) for each in (rows, others))
    return left.mT @ right


class Neighbours(kf.Fisher):
    """Adds each layer's cross-moments with the next. The rule averages them along with its own."""

    relates_blocks = True

    def measure_probe(self, targets, gradients, accumulator, first):
        super().measure_probe(targets, gradients, accumulator, first)
        for (block, sample), (_, following) in pairwise(targets.layers):
            if first:  # a mean over the rows, as A is
                accumulator.add(block.layout, {"next inputs": cross(sample.inputs(), following.inputs())}, None)
            outputs = cross(sample.outputs(gradients), following.outputs(gradients))
            accumulator.add(block.layout, {"next outputs": outputs}, 1)  # it scales with the loss, as G does


def damped_factors(block, damping):
    moments = block.rule.moments
    shares = block.rule.split.divide(damping, block.rule.sizes(moments))
    factors = moments["inputs"], moments["outputs"]
    return [each + share * torch.eye(each.shape[-1]).to(each) for each, share in zip(factors, shares, strict=True)]


def diagonalise(whole, part):
    """s and K such that K' whole K = I and K' part K = diag(s)."""
    half = torch.linalg.inv(torch.linalg.cholesky(whole))
    values, basis = torch.linalg.eigh(half @ part @ half.mT)
    return values, half.mT @ basis


class Tridiagonal(kf.Solver):
    """For brevity it factorises at every step."""

    needs_estimator = True

    def solve(self, step):
        blocks, v = step.blocks, step.to_matrices(step.signal)
        a, g = zip(*(damped_factors(block, step.preconditioner.damping(block)) for block in blocks), strict=True)
        result = [torch.zeros_like(each) for each in v]
        result[-1] = torch.linalg.solve(g[-1], torch.linalg.solve(a[-1], v[-1], left=False))
        for i, block in enumerate(blocks[:-1]):
            cross_a, cross_g = block.rule.moments["next inputs"], block.rule.moments["next outputs"]
            psi_a = torch.linalg.solve(a[i + 1], cross_a, left=False)
            psi_g = torch.linalg.solve(g[i + 1], cross_g, left=False)
            # What the next layer leaves unexplained has a difference of two Kronecker products as its covariance.
            residual = v[i] - psi_g @ v[i + 1] @ psi_a.mT
            (s_a, k_a), (s_g, k_g) = diagonalise(a[i], psi_a @ cross_a.mT), diagonalise(g[i], psi_g @ cross_g.mT)
            solved = k_g @ (k_g.mT @ residual @ k_a / (1 - s_g[..., None] * s_a[:, None])) @ k_a.mT
            result[i] += solved
            result[i + 1] -= psi_g.mT @ solved @ psi_a
        return step.from_matrices(result)


def tridiagonal_kfac(model, fisher="sampled", **settings):
    # Neighbours must read the same examples, which a subsample does not ensure. The solver needs whole factors.
    return kf.KFAC(model, dense=True, **settings).replace(source=Neighbours(fisher), solver=Tridiagonal(), subsample=1)


if __name__ == "__main__":
    torch.manual_seed(0)
    x = torch.randn(256, 4)
    model = nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 4))
    opt = tridiagonal_kfac(model)
    losses = [opt.step(lambda: F.cross_entropy(model(x), x.argmax(1))) for _ in range(30)]
    print(f"{opt.summary()}\nloss {losses[0]:.4f} -> {losses[-1]:.4f}")
