"""A run that began under release 0.1.0 keeps that release's default parts."""

import pytest
import torch

import kfac_family as kf
from loops import stored
from loops.harness import Run, assert_identical, through_a_file

RELEASED = torch.load(stored.FOLDER / "version-1.pt", weights_only=True)
changed_methods = pytest.mark.parametrize("method", ["kfac", "ekfac", "kbfgs", "kbfgsl"])


def parts(run):
    return [type(part) for part in (run.optimizer.recipe.damping, *run.optimizer.recipe.rules)]


@changed_methods
def test_a_run_that_is_resumed_at_every_step_follows_the_release(method):
    state = RELEASED[method]["state"]
    for index in stored.AFTER:
        run = Run(method, exact=False).load(through_a_file(state)).train([index])
        assert parts(run) == [kf.Relaxing, kf.Momentum, kf.TrustRegion, kf.Averaging]
        state = run.state()
    torch.testing.assert_close(run.weights, RELEASED[method]["later weights"], rtol=0, atol=1e-7)


@changed_methods
@pytest.mark.parametrize("fault", ["another method", "lost groups"])
def test_a_load_that_fails_after_the_swap_changes_nothing(method, fault):
    state = through_a_file(RELEASED["kbfgs" if method.endswith("kfac") else "kfac"]["state"]["optimizer"])
    if fault == "lost groups":
        state = {name: each for name, each in RELEASED[method]["state"]["optimizer"].items() if name != "param_groups"}
    run = Run(method).train(range(2))
    with pytest.raises(kf.CheckpointError):
        run.optimizer.load_state_dict(state)
    assert_identical(run.train([2]).state(), Run(method).train(range(3)).state())


@changed_methods
def test_the_same_optimizer_then_takes_a_checkpoint_of_today(method):
    today = Run(method).train(range(2))
    run = Run(method).load(RELEASED[method]["state"]).load(today.state())
    assert_identical(run.train([2]).state(), today.train([2]).state())


def test_a_new_run_is_given_no_earlier_parts():
    state = Run("kfac", damping=kf.Relaxing()).train([0]).state()
    with pytest.raises(kf.CheckpointError, match="Relaxing where this optimizer has Balanced"):
        Run("kfac").load(state)


def test_an_earlier_run_may_be_given_an_end():
    run = Run("kfac", exact=False, total_steps=10).load(RELEASED["kfac"]["state"])
    assert run.optimizer.rates_at(9) == [0.5]
