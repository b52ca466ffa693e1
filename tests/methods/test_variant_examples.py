"""The examples of a rule, a source and a solver, against dense matrices."""

import runpy
from itertools import accumulate, pairwise
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

import oracles
from methods.backwards import Backwards
from oracles import error

EXAMPLES = Path(__file__).parents[2] / "examples"
PLAIN = {"damping": 0.01, "trust_region": None, "averaging": 0.0}


def example(file, name):
    return runpy.run_path(str(EXAMPLES / f"{file}.py"))[name]


def test_unitwise_rule_inverts_each_units_block_of_the_gauss_newton_matrix(device):
    layers = [nn.Conv2d(2, 2, 2), nn.Tanh(), nn.Conv2d(2, 2, 2), nn.Flatten(), nn.Linear(8, 3)]
    model = nn.Sequential(*layers).to(device, torch.float64)
    x, y = torch.randn(6, 2, 4, 4).to(device, torch.float64), torch.randint(3, (6,)).to(device)
    slope, curvature, _ = oracles.newton_step(model, x, lambda z: F.cross_entropy(z, y), 0.01)
    numbers = [torch.arange(len(each.weight))[:, None] + 10 * at for at, each in enumerate(oracles.layers_of(model))]
    unit = oracles.flat_of(number.expand(-1, 9) for number in numbers).to(device)
    expected = -torch.linalg.solve(oracles.damped(curvature * (unit == unit[:, None]), 0.01), slope)
    opt = example("unitwise_rule", "unitwise")(model, fisher="exact", **PLAIN)
    assert error(oracles.update_of(opt, model, oracles.cross_entropy(model, x, y)), expected) < 1e-10


def test_diagonal_source_gives_the_factors_of_a_loss_with_that_hessian(device):
    model, x, y = oracles.classification(device=device)
    diagonal = oracles.output_hessian(model(x), lambda z: F.cross_entropy(z, y)).diagonal()
    factors = oracles.kfac_factors(model, x, lambda z: diagonal @ z.flatten().square() / 2)
    closure = oracles.cross_entropy(model, x, y)
    expected = [
        -oracles.kronecker_solve(*oracles.trace_ratio(a, g, 0.01), oracles.gradient_matrix(layer, closure()))
        for layer, (a, g) in zip(oracles.layers_of(model), factors, strict=True)
    ]
    opt = example("diagonal_source", "diagonal_kfac")(model, **PLAIN)
    assert error(oracles.update_of(opt, model, closure), oracles.flat_of(expected)) < 1e-10


def test_tridiagonal_solver_inverts_the_chain_with_the_kronecker_blocks_as_its_marginals(device):
    _, x, y = oracles.classification(widths=(3, 2), device=device)
    model = Backwards(3, 3, 3, 3, 2).to(device, torch.float64)
    outputs, seen = oracles.traced(model, x)
    a = [rows[:, 0] for rows, _ in seen.values()]
    g = [oracles.exact_probes(outputs, lambda z: F.cross_entropy(z, y), z).flatten(0, 1) for _, z in seen.values()]

    def block(i, j):
        sides = a[i].T @ a[j] / len(x), g[i].T @ g[j]
        inputs, outputs = oracles.trace_ratio(*sides, 0.01) if i == j else sides
        return torch.kron(outputs, inputs)

    # The precision of a chain: that of each pair of neighbours, less that of each layer which is in two pairs.
    starts = [0, *accumulate(len(block(i, i)) for i in range(4))]
    precision = x.new_zeros(starts[-1], starts[-1])
    for i, j in pairwise(range(4)):
        pair, own = slice(starts[i], starts[j + 1]), slice(starts[i], starts[j])
        precision[pair, pair] += torch.cat([torch.cat([block(k, i), block(k, j)], 1) for k in (i, j)]).inverse()
        precision[own, own] -= block(i, i).inverse() * (i > 0)
    slope = oracles.flatten(oracles.gradient_matrix(layer, F.cross_entropy(outputs, y)) for layer in seen)
    expected = [each.view(-1, 4) for each in (-precision @ slope).tensor_split(starts[1:-1])]

    opt = example("tridiagonal_solver", "tridiagonal_kfac")(model, "exact", **PLAIN)
    chunks = [oracles.cross_entropy(model, x[part], y[part]) for part in (slice(5), slice(5, None))]
    assert error(oracles.update_of(opt, model, chunks), oracles.flat_of(expected[::-1])) < 1e-10
    opt.step(chunks)
