"""Every combination of registered parts trains, or is refused at construction with the reason."""

import math
from functools import partial
from itertools import product

import pytest
import torch

import kfac_family as kf
import oracles

POLICY_ARGUMENTS = {"scheduled": lambda index: 0.3 * 0.9**index}
MOMENTS = ("shampoo", "soap", "muon", "kl-shampoo", "foof")


def refusal(estimator, policy, rule, solver):
    """What the message must say, for the combinations that mean nothing."""
    if estimator is None and solver == "direct":
        return "needs an estimator"
    needs_size = rule in ("polyak", "trust-region", "change-limit") or policy in ("balanced", "relaxing")
    if estimator in (None, *MOMENTS) and needs_size:
        return "needs the size of the loss's curvature"
    if estimator in MOMENTS and (policy == "levenberg-marquardt" or solver == "cg"):
        return "only an epsilon"
    return None


@pytest.mark.parametrize(("estimator", "solver"), list(product([None, *kf.ESTIMATORS], kf.SOLVERS)))
@pytest.mark.parametrize("rule", [None, *kf.STEP_RULES])
@pytest.mark.parametrize("policy", kf.DAMPING)
def test_combination_trains_or_is_refused(estimator, policy, rule, solver):
    model, x, y = oracles.classification(12, (3, 3, 2), dtype=torch.float32)
    build = partial(
        kf.SecondOrder,
        model,
        estimator and kf.ESTIMATORS[estimator](),
        lr=0.02,
        damping=kf.DAMPING[policy](POLICY_ARGUMENTS.get(policy, 0.3)),
        solver=kf.SOLVERS[solver](),
        steps=[kf.STEP_RULES[rule]()] if rule else [],
    )
    if reason := refusal(estimator, policy, rule, solver):
        with pytest.raises(ValueError, match=reason):
            build()
        return
    opt, closure = build(), oracles.cross_entropy(model, x, y)
    losses = [opt.step(closure) for _ in range(3)]
    assert closure() < losses[-1] < losses[0]
    diagnostics = opt.diagnostics
    assert all(map(math.isfinite, diagnostics.values()))
    assert not diagnostics["skipped"]
    assert diagnostics["damping"] > 0 != diagnostics["step_scale"]
    assert ("rho" in diagnostics) == (policy == "levenberg-marquardt")
    assert ("cg_iterations" in diagnostics) == (solver == "cg")


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (lambda: kf.Estimator(kf.Secant(), kf.Kronecker()), "Kronecker works from .* but Secant provides pairs"),
        (lambda: kf.Estimator(kf.Fisher(), kf.SecantKronecker()), "works from pairs, but Fisher provides probes"),
        (lambda: kf.Estimator(kf.GradientMoments(), kf.CorrectedEigenbasis()), "works from probes"),
        (lambda: kf.Estimator(kf.Secant(), kf.SecantKronecker(), sharing="reduce"), "pools Fisher probes"),
        (lambda: kf.Kronecker(outputs=kf.BFGS()), "go in SecantKronecker"),
    ],
)
def test_parts_that_do_not_fit_are_refused(build, reason):
    with pytest.raises((TypeError, ValueError), match=reason):
        build()


@pytest.mark.parametrize(
    "other", [kf.Momentum(), kf.Averaging(), kf.NormConstraint(), kf.TrustRegion(), kf.Polyak(), kf.Grafting()]
)
def test_quadratic_model_refuses_a_second_rule_for_the_same_job(other):
    with pytest.raises(ValueError, match=f"QuadraticModel cannot work with {type(other).__name__}: "):
        kf.SecondOrder(oracles.mlp(2, 2), kf.ESTIMATORS["kfac"](), lr=1, damping=1, steps=[other, kf.QuadraticModel()])


@pytest.mark.parametrize(("curvature", "fired"), [(10.0, "s"), (0.4, "y"), (1.0, "")])
def test_diagnostics_count_the_pairs_that_were_damped(curvature, fired):
    """In one dimension y = curvature * s. With H = 1, Powell's stage fires above 5, and the second under 0.5."""
    model = oracles.mlp(1, 1)
    opt = kf.KBFGS.paper(model, lr=0.01, damping=0.25)
    opt.step(lambda: curvature / 2 * model(torch.ones(1, 1).double()).square().sum())
    names = ("pairs", "pairs_damped_s", "pairs_damped_y", "pairs_skipped")
    assert [opt.diagnostics[name] for name in names] == [1, fired == "s", fired == "y", 0]
