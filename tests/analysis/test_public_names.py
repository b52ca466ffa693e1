"""The analysis stands on public names alone, and those that it needs work by themselves."""

import ast
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import kfac_analysis as ka
import kfac_family as kf
import kfac_layers
import oracles
from analysis.networks import with_closure

PUBLIC = {"kf": kf.__all__, "kfac_family": kf.__all__, "kfac_layers": kfac_layers.__all__}
OF_OTHERS = {"_asdict", "_replace", "_fields", "_repr_html_", "_foreach_add_"}  # named tuples, notebooks and torch
TREES = {path: ast.parse(path.read_text(encoding="utf-8")) for path in Path(ka.__file__).parent.rglob("*.py")}


def private_names(node):
    if isinstance(node, ast.ImportFrom) and node.module in PUBLIC:
        return [alias.name for alias in node.names if alias.name not in PUBLIC[node.module]]
    if not isinstance(node, ast.Attribute) or node.attr in OF_OTHERS:
        return []
    owner = ast.unparse(node.value)
    hidden = node.attr not in PUBLIC[owner] if owner in PUBLIC else node.attr.startswith("_") and owner != "self"
    return [node.attr] * hidden


def test_only_exported_names_and_public_attributes_are_used():
    found = [
        (path.name, name) for path, tree in TREES.items() for node in ast.walk(tree) for name in private_names(node)
    ]
    assert [(path, name) for path, name in found if not name.startswith("__")] == []


def test_nothing_branches_on_the_class_of_a_part():
    def is_part(name):
        return isinstance(kind := getattr(kf, name, None), type) and kf.Part in kind.__mro__[1:]

    tests = [
        node
        for tree in TREES.values()
        for node in ast.walk(tree)
        if isinstance(node, ast.Compare)
        or ast.unparse(getattr(node, "func", ast.Pass())) in ("isinstance", "issubclass")
    ]
    parts = [node.attr for test in tests for node in ast.walk(test) if is_part(getattr(node, "attr", ""))]
    assert parts == []


def test_loss_and_gradient_weighs_chunks_and_leaves_no_trace():
    model, x, y = oracles.classification()
    chunks = (lambda: F.cross_entropy(model(x[rows]), y[rows]) for rows in (slice(3), slice(3, None)))  # noqa: B023
    loss, gradient = kf.loss_and_gradient(model, chunks)
    assert all(parameter.grad is None for parameter in model.parameters())
    assert_close(loss, F.cross_entropy(model(x), y))
    assert_close(kf.flatten(gradient), oracles.gradient(model, F.cross_entropy(model(x), y)))


def test_undoing_brings_everything_back_after_an_error():
    model, closure = with_closure("normalised")
    closure().backward()

    def everything():
        tensors = [*model.state_dict().values(), *(p.grad for p in model.parameters()), torch.get_rng_state()]
        return [tensor.clone() for tensor in tensors]

    before = everything()
    with pytest.raises(KeyError), kf.undoing(model):  # noqa: PT012
        kf.KFAC(model).step(closure)
        raise KeyError
    assert_close(everything(), before, rtol=0, atol=0)


def test_exact_factors_multiply_to_the_gauss_newton_matrix_of_least_squares():
    model, x = torch.nn.Linear(3, 2, bias=False).double(), torch.randn(7, 3).double()

    def closure():
        return F.mse_loss(model(x), x[:, :2])

    (factors,) = kf.exact_factors(model, closure).values()
    assert factors.keys() == {"inputs", "ggn"}
    assert_close(torch.kron(factors["ggn"][0], factors["inputs"][0]), oracles.hessian(closure(), [model.weight]))
