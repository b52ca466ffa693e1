"""A user's rule, factor, solver or step rule gets figures that are its own."""

import pytest
import torch
from torch.testing import assert_close

import kfac_analysis as ka
import kfac_family as kf
import oracles
from analysis.networks import with_closure
from kfac_analysis.comparison import direction
from oracles import damped, error

DAMPING = 0.05


def method(rule=None, **parts):
    estimator = kf.Estimator(kf.Fisher("exact"), rule or kf.Kronecker())
    return lambda model: kf.SecondOrder(model, estimator, lr=0.1, damping=DAMPING, **parts)


def compared(model, closure, build, **options):
    return ka.compare(model, closure, {"it": build, "plain": method()}, damping=DAMPING, steps=3, **options)


def tracked(model, closure, build, **options):
    opt = build(model)
    with ka.Tracker(opt, closure, every=2, **options) as tracker:
        for _ in range(2):
            opt.step(closure)
    return opt, tracker.report()


def step_columns(report, g, step):
    r = damped(report.tensors["ggn"], DAMPING)
    newton = torch.linalg.solve(r, g)
    return {
        "angle": float(torch.cosine_similarity(step, newton, 0).acos().rad2deg()),
        "decrease": float((g @ step - step @ r @ step / 2) / (g @ newton / 2)),
    }


def has(row, expected):
    return {name: row[name] for name in expected} == pytest.approx(expected, rel=1e-5)


class Twice(kf.Direct):
    def solve(self, step):
        answer = super().solve(step)
        for tensor in answer.values():
            tensor.mul_(2)
        return answer


class Refined(kf.Solver):
    """One step of Richardson's iteration, which couples the layers."""

    needs = kf.Need.CURVATURE

    def solve(self, step):
        first = step.precondition(step.signal)
        product = step.curvature_times(first)
        second = step.precondition({n: step.signal[n] - product[n] - step.damping * first[n] for n in first})
        return {name: first[name] + 0.1 * second[name] for name in first}


@pytest.mark.parametrize("solver", [Twice, Refined])
def test_a_linear_solver_gets_its_own_matrix(device, solver):
    model, closure = with_closure("mlp", device)
    report = compared(model, closure, method(solver=solver()))
    p, r = report.tensors["plain, as it is"].inverse(), damped(report.tensors["ggn"], DAMPING)
    own, g = 2 * p if solver is Twice else p + 0.1 * (p - p @ r @ p), oracles.gradient(model, closure())
    row = report["methods"].row(method="it")
    assert error(report.tensors["it, as it is"], own.inverse()) < 1e-9
    assert has(row, step_columns(report, g, own @ g) | {"frobenius": error(own.inverse(), r)})
    assert "matrix_of" not in row
    assert report["stages"].where(method="it").column("stage") == ["as it is"]
    assert set(report["factors"].where(method="it").column("matrix_of")) == {"preconditioner"}


def test_the_tracker_measures_the_solver_on_the_statistics_as_they_are():
    model, closure = with_closure("mlp")
    opt, report = tracked(model, closure, method(solver=Twice()))
    own, r = 2 * oracles.dense_inverse(opt, model), damped(kf.ggn(model, closure).to_dense(), DAMPING)
    assert report["measures"].row(step=2)["frobenius"] == pytest.approx(error(own.inverse(), r))


def test_a_solver_without_an_estimator_gets_a_matrix_if_it_is_linear():
    def exact(model):
        return kf.SecondOrder(model, None, lr=1, damping=1.0, solver=kf.ConjugateGradient(1e-12))

    row = compared(*with_closure("mlp"), exact)["methods"].row(method="it")
    assert [row["frobenius"], row["condition"]] == pytest.approx([0, 1], abs=1e-8)


@pytest.mark.parametrize("reason", ["not linear", "too slow", "matrix-free"])
def test_the_figures_of_a_preconditioner_are_labelled_wherever_they_appear(reason, monkeypatch):
    if reason == "too slow":
        monkeypatch.setattr(direction, "perf_counter", iter(range(0, 10**6, 100)).__next__)
    build = method(solver=kf.ConjugateGradient(max_iterations=2) if reason == "not linear" else Twice())
    report = compared(*with_closure("mlp"), build, matrix_free=reason == "matrix-free", probes=4)
    rows = [row for table in report.tables.values() for row in table.rows]
    for name, label in (("it", "preconditioner"), ("plain", None)):
        assert {row.get("matrix_of") for row in rows if name in (row.get("method"), row.get("matrix"))} == {label}
    for name in report.drawings.keys() - {"density"}:
        texts = [each.get_text() for each in report.figure(name).findobj(lambda each: hasattr(each, "get_text"))]
        assert "it" not in texts
        assert any("it's preconditioner" in text.lower() for text in texts)


class Warm(kf.Solver):
    """Goes on from its last answer, and takes longer strides as it gains experience."""

    needs = kf.Need.CURVATURE
    last, calls = kf.saved("last", {}), kf.saved("calls", 0)

    def solve(self, step):
        x = self.last or {name: torch.zeros_like(each) for name, each in step.signal.items()}
        product, self.calls = step.curvature_times(x), self.calls + 1
        move = step.precondition({n: step.signal[n] - product[n] - step.damping * x[n] for n in x})
        self.last = {name: x[name] + 0.1 * self.calls * move[name] for name in x}
        return self.last


def test_a_solver_keeps_what_it_gathers_but_not_its_warm_start():
    tensors = compared(*with_closure("mlp"), method(solver=Warm())).tensors
    assert_close(0.4 * tensors["it, as it is"], tensors["plain, as it is"])


class Signs(kf.StepRule):
    def shape_update(self, step, update):
        return {name: 1e-3 * each.sign() for name, each in update.items()}


class WeightsFirst(kf.StepRule):
    def shape_signal(self, step):
        step.signal = {name: each * each.ndim for name, each in step.signal.items()}


def test_step_rules_count_if_they_turn_the_direction(device):
    model, closure = with_closure("mlp", device)
    controls = [kf.Momentum(), kf.TrustRegion(), kf.Backtracking()]
    rules = {"plain": [], "controlled": controls, "signs": [Signs()], "weights": [WeightsFirst(), *controls]}
    report = ka.compare(model, closure, {name: method(steps=rules[name]) for name in rules}, damping=DAMPING, steps=3)
    rows = {name: report["methods"].row(method=name) for name in rules}
    p, g = report.tensors["plain, as it is"].inverse(), oracles.gradient(model, closure())
    assert rows["controlled"] | {"method": "plain"} == pytest.approx(rows["plain"])
    assert has(rows["signs"], step_columns(report, g, 1e-2 * (p @ g).sign()))
    assert rows["signs"]["matrix_of"] == "preconditioner"
    scales = torch.cat([torch.full_like(each, each.ndim).flatten() for each in model.parameters()])
    assert error(report.tensors["weights, as it is"].inverse(), p * scales) < 1e-9


class OwnNames(kf.Rule):
    def measure_inputs(self, inputs, sample):
        return {"covariance": inputs.gram()}

    def factorise(self, moments, damping):
        values, vectors = torch.linalg.eigh(moments["covariance"])
        return values[:, None] + damping.total, vectors

    def apply(self, matrix):
        values, vectors = self.inverses
        return matrix @ vectors / values @ vectors.mT


class Renamed(kf.Kronecker):
    measure_inputs, factorise, apply = OwnNames.measure_inputs, OwnNames.factorise, OwnNames.apply


class NoStatistics(kf.Rule):
    def apply(self, matrix):
        return 3 * matrix


@pytest.mark.parametrize("rule", [OwnNames, Renamed, NoStatistics])
def test_a_rule_of_any_make_is_measured(device, rule):
    model, closure = with_closure("mlp", device)
    opt, history = tracked(model, closure, method(rule()))
    p, row = oracles.dense_inverse(opt, model), history["measures"].row(step=2)
    low, high = torch.linalg.eigvalsh(p)[[0, -1]].tolist()
    frobenius = error(p.inverse(), damped(kf.ggn(model, closure).to_dense(), DAMPING))
    assert has(row, {"inverse_smallest": low, "inverse_largest": high, "frobenius": frobenius})
    assert ka.compare(opt, closure)["factors"].where(side="A").rows == []
    bar = ka.compare(opt, closure, matrix_free=True)["methods"].rows[0]["frobenius"]
    assert bar.low <= frobenius <= bar.high


class Orthogonal(kf.Rule):
    def apply(self, matrix):
        u, _, v = torch.linalg.svd(matrix, full_matrices=False)
        return u @ v


class Clipped(kf.Kronecker):
    def apply(self, matrix):
        return super().apply(matrix).clamp(-1000, 1000)


@pytest.mark.parametrize("rule", [Orthogonal, Clipped])
def test_a_rule_that_is_not_linear_has_only_step_columns(device, rule, tmp_path):
    model, closure = with_closure("mlp", device)
    opt, history = tracked(model, closure, method(rule()))
    assert history["measures"].columns == ["step", "loss", "angle", "decrease", "best_decrease"]
    assert history["bounds"].rows == []
    history.figure("history")
    report, (_, gradient) = ka.compare(model, closure, {"it": opt}), kf.loss_and_gradient(model, closure)
    row = report["methods"].row(method="it")
    assert row.keys() == {"method", "damping", "angle", "decrease", "best_decrease"}
    if rule is Clipped:  # the other's gradient lacks rank, so rounding decides a part of its step
        assert has(row, step_columns(report, kf.flatten(gradient), kf.flatten(opt.preconditioner.apply(gradient))))
    assert [name for name, table in report.tables.items() if table.where(method="it").rows] == ["methods"]
    assert ka.compare(opt, closure, matrix_free=True, probes=4)["methods"].columns == ["method", "damping"]


class Sketched(kf.MomentFactor):
    """Its statistic has the shape of A, and its inverse is a tuple."""

    def measure(self, rows):
        return 2 * rows.gram()

    def invert(self, moment, damping):
        values, vectors = torch.linalg.eigh(moment / 2)
        return values[..., None] + damping, vectors

    def solve(self, inverse, matrix):
        return inverse[1] @ (inverse[1].mT @ matrix / inverse[0])


def test_a_sketch_is_not_taken_for_the_factor(device):
    factors = compared(*with_closure("mlp", device), method(kf.Kronecker(Sketched())))["factors"]
    a, g = (factors.row(method="it", layer="linear 0", side=side) for side in "AG")
    assert "factor" not in a
    assert max(a["inverse"], g["factor"], g["inverse"]) < 1e-9
