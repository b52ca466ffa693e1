import math
import warnings
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import kfac_family as kf
from kfac_family.engine.transaction import MAX_FAILURES
from loops.harness import (
    METHODS,
    Run,
    assert_identical,
    both_precisions,
    every_method,
    mlp,
    needs_closure,
    noisy,
    records_layers,
    tensors,
)


def changed(change):
    def make():
        model = nn.Sequential(nn.Linear(4, 6), nn.ReLU(), nn.Linear(6, 4))
        with torch.no_grad():
            change(model)
        return model

    return make


def same(x):
    return x


plain = changed(same)
DEGENERATE = {
    "fewer examples than the width": (plain, 2, same),
    "one example": (plain, 1, same),
    "dead units": (changed(lambda model: model[0].bias.fill_(-100)), 8, same),
    "a constant feature": (plain, 8, lambda x: F.pad(x[:, 1:], (1, 0), value=1.0)),
    "large inputs": (plain, 8, lambda x: 1e4 * x),
    "zero inputs": (plain, 8, torch.zeros_like),
    "a zero head": (changed(lambda model: model[2].weight.zero_()), 8, same),
    "all zero": (changed(lambda model: [parameter.zero_() for parameter in model.parameters()]), 8, same),
}


@every_method
@both_precisions
@pytest.mark.filterwarnings("error")
def test_degenerate_batches_and_models_give_finite_steps(method, dtype, device):
    for case, (make, size, spoil) in DEGENERATE.items():
        run = Run(method, make, dtype, device, exact=False)
        for index in range(2):
            x, y = run.batch(index, size)
            run.optimizer.step(partial(run.loss, spoil(x), y))
        assert all(tensor.isfinite().all() for tensor in tensors(run.state())), case


@every_method
@both_precisions
@pytest.mark.parametrize("constant", [0.0, 1.0])
@pytest.mark.filterwarnings("error")
def test_a_zero_gradient_moves_nothing_and_training_goes_on(method, constant, dtype):
    run = Run(method, dtype=dtype)
    x, _ = run.batch(0)
    target = run.model(x).detach()
    for _ in range(2):
        run.optimizer.step(lambda: F.mse_loss(run.model(x), target) + constant)
    assert torch.equal(run.weights, run.start)
    assert not torch.equal(run.train(range(4)).weights, run.start)
    assert all(tensor.isfinite().all() for tensor in tensors(run.state()))


def spoilt(run, value):
    x, y = run.batch(50)
    x[0, 0] = value
    return partial(run.loss, x, y)


@every_method
@both_precisions
def test_a_bad_batch_is_skipped_with_a_warning_and_poisons_nothing(method, dtype, device):
    run, clean = (Run(method, noisy, dtype, device, exact=False).measuring_every(2) for _ in range(2))
    for index, value in enumerate([math.nan, math.inf, -math.inf]):
        bad = spoilt(run, value)
        with pytest.warns(RuntimeWarning, match="skipped") as caught:
            run.optimizer.step(bad)
        assert caught[0].filename == __file__
        run.optimizer.zero_grad()
        run.backward(bad)
        with pytest.warns(RuntimeWarning, match="skipped"):
            run.optimizer.step()
        assert run.optimizer.diagnostics["skipped"]
        run.train([index])
    assert_identical(run.state(), clean.train(range(3)).state())


@every_method
def test_an_infinite_loss_with_a_finite_gradient_is_skipped(method):
    run = Run(method)
    with pytest.warns(RuntimeWarning, match="its loss held"):
        run.optimizer.step(lambda: run.closure(0)() + math.inf)
    assert_identical(run.state(), Run(method).state())


@every_method
@pytest.mark.filterwarnings("ignore:A step was skipped")
def test_only_an_unbroken_run_of_bad_batches_raises(method):
    run = Run(method, exact=False)
    for index in range(2):
        before = run.train([index]).state()
        for _ in range(MAX_FAILURES - 1):
            run.optimizer.step(spoilt(run, math.nan))
    with pytest.raises(kf.NumericalFailure, match=f"{MAX_FAILURES} steps in a row"):
        run.optimizer.step(spoilt(run, math.nan))
    assert_identical(run.state(), before)


@pytest.mark.parametrize("method", [name for name in METHODS if records_layers(name)])
def test_a_bad_warm_start_raises_and_keeps_the_factors(method):
    run = Run(method).train([0])
    before = run.state()
    with pytest.raises(kf.NumericalFailure, match="statistics held inf or nan"):
        run.optimizer.warm_start([run.closure(1), spoilt(run, math.nan)])
    assert_identical(run.state(), before)


@every_method
@pytest.mark.filterwarnings("ignore:A step was skipped")
def test_a_diverging_run_ends_with_an_error_or_finite_weights(method):
    run = Run(method, partial(nn.Linear, 4, 4), torch.float32, exact=False, lr=1e30)
    x, _ = run.batch(0)
    try:
        for _ in range(MAX_FAILURES + 3 if not needs_closure(method) else 3):
            run.optimizer.step(lambda: F.mse_loss(run.model(x), x))
    except kf.NumericalFailure:
        assert run.optimizer.diagnostics["skipped"]
    assert all(tensor.isfinite().all() for tensor in tensors(run.state()))


class Brittle(kf.Cholesky):
    """Fails wherever the class's `works` says so."""

    works = staticmethod(lambda moment, damping: True)

    def invert(self, moment, damping):
        inverse = super().invert(moment, damping)
        return inverse if type(self).works(moment, damping) else inverse * math.nan


def raise_linalg_error(moment, damping):
    raise torch.linalg.LinAlgError


@pytest.mark.parametrize(
    ("works", "events", "damping"),
    [
        (lambda moment, damping: moment.dtype == torch.float64, 1, 0.01),
        (lambda moment, damping: damping > 0.5, 2, 1.0),
        (raise_linalg_error, 3, None),
    ],
    ids=["float64", "more damping", "the last one"],
)
def test_a_failed_factorisation_is_retried_and_counted_by_layer(works, events, damping, monkeypatch, device):
    run = Run("kfac", dtype=torch.float32, device=device)
    brittle, sound = (
        kf.Estimator(kf.Fisher("exact"), kf.Kronecker(factor, split=kf.SquareRoot())) for factor in (Brittle(), None)
    )
    run.optimizer = kf.SecondOrder(run.model, {"0.*": brittle, "*": sound}, lr=0.1, damping=0.01)
    block = next(iter(run.train([0]).optimizer.preconditioner.blocks))
    expected = block.rule.inverses["inputs"]
    monkeypatch.setattr(Brittle, "works", staticmethod(works))
    run.train([1, 2])
    if damping is not None:
        expected = torch.linalg.inv(block.rule.moments["inputs"] + damping**0.5 * torch.eye(5, device=device))
    torch.testing.assert_close(block.rule.inverses["inputs"], expected, rtol=1e-4, atol=1e-5)
    names = ["retried in float64: 2", "retried with more damping: 2", "kept the last factorisation: 2"]
    notes = {row.parameter: row.note for row in run.optimizer.summary().rows}
    assert (notes["0.weight"], notes["2.weight"]) == ("; ".join(names[:events]), "")


def adapts(method):
    try:
        kf.METHODS[method](mlp(), damping=kf.LevenbergMarquardt())
    except (TypeError, ValueError):
        return False
    return True


adaptive_methods = pytest.mark.parametrize("method", [name for name in METHODS if adapts(name)])


@adaptive_methods
def test_adaptive_damping_recovers_from_a_start_wrong_by_1000_times(method):
    def final(start):
        run = Run(method, damping=kf.LevenbergMarquardt(start), exact=False)
        closure = partial(run.loss, *run.batch(0, 256))
        first = float(run.optimizer.step(closure))
        for _ in range(19):
            run.optimizer.step(closure)
        return first - closure().item()

    too_low, right, too_high = map(final, (1e-4, 0.1, 100.0))
    assert min(too_low, too_high) > 0.5 * right > 0


@adaptive_methods
def test_a_step_that_raises_the_loss_is_undone(method):
    run = Run(method, damping=kf.LevenbergMarquardt(0.01), lr=1e6)
    run.optimizer.recipe.rules = [rule for rule in run.optimizer.recipe.rules if not rule.needs]
    run.train([0])
    assert run.optimizer.diagnostics["rejected"]
    assert torch.equal(run.weights, run.start)
    assert run.optimizer.recipe.damping.value > 0.01


@pytest.mark.parametrize("method", [kf.KBFGS, kf.KBFGSL])
def test_only_published_double_damping_is_limited_to_damping_under_1(method):
    with pytest.raises(ValueError, match=r"damping must lie in \(0, 1\) for DoubleDamping"):
        method.paper(mlp(), damping=1.0)
    run = Run("kbfgs")
    run.optimizer = method(run.model, damping=30.0)
    assert run.train(range(3)).optimizer.diagnostics["pairs_skipped"] == 0


class Fused(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn, self.head = nn.LSTM(2, 8, batch_first=True), nn.Linear(8, 4)

    def forward(self, x):
        hidden = self.rnn(x.view(-1, 2, 2))[0][:, None]
        return self.head(F.scaled_dot_product_attention(hidden, hidden, hidden)[:, 0, -1])


@adaptive_methods
def test_products_pass_through_fused_kernels_and_restore_the_settings(method, device):
    def settings():
        backends = torch.backends
        return backends.cudnn.enabled, backends.mkldnn.enabled, backends.cuda.flash_sdp_enabled()

    before, ratios = settings(), []
    for dtype in (torch.float32, torch.float64):
        with warnings.catch_warnings(action="error"):
            run = Run(method, Fused, dtype, device, damping=kf.LevenbergMarquardt(0.5)).train([0])
        ratios.append(run.optimizer.diagnostics["rho"])
    assert ratios[0] == pytest.approx(ratios[1], abs=0.02)
    assert settings() == before
