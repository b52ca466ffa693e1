"""A mistake in the user's loop is named, and a sound loop that resembles it stays quiet."""

import copy
import itertools
from functools import partial

import pytest
import torch
import torch.nn.functional as F

import kfac_family as kf
import oracles
from loops.harness import Run, every_method

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def loss(model, x, y):
    return F.cross_entropy(model(x), y)


@pytest.mark.parametrize("method", [kf.KFAC, kf.KBFGS, kf.NewtonCG, kf.SOAP])
def test_optimizer_of_another_model_is_refused_unless_it_has_stepped(method):
    model, x, y = oracles.classification(8)
    other = copy.deepcopy(model)
    opt = method(model)
    with pytest.raises(ValueError, match="another model or a copy"):
        opt.step(partial(loss, other, x, y))
    opt.step(partial(loss, model, x, torch.full_like(y, -100)))
    assert opt.diagnostics["skipped"]
    opt.step(partial(loss, model, x, y))
    opt.step(partial(loss, other, x, y))
    assert opt.diagnostics["skipped"]


@every_method
@pytest.mark.parametrize("steps", [0, 1, 2])
def test_a_step_with_neither_loss_nor_gradient_is_an_error(method, steps):
    run = Run(method).measuring_every(2).train(range(steps))
    before, opt = run.weights, run.optimizer

    def empty_block():
        with opt.record(run.closure(0)):
            pass
        opt.step()

    def cleared_too_early():
        run.backward(run.closure(0))
        opt.zero_grad()
        opt.step()

    for attempt in (lambda: opt.step(lambda: run.closure(0)() and None), opt.step, empty_block, cleared_too_early):
        opt.zero_grad()
        with pytest.raises(ValueError, match=r"neither a loss nor a gradient|saw no backward|needs a closure"):
            attempt()
    assert torch.equal(run.weights, before)


@pytest.mark.parametrize("steps", [1, 2])
def test_an_empty_block_does_not_reuse_the_last_gradient(steps):
    run = Run("kfac").measuring_every(2).train(range(steps))
    with run.optimizer.record():
        pass
    with pytest.raises(ValueError, match="saw no backward"):
        run.optimizer.step()


@pytest.mark.parametrize("method", ["kbfgs", "newton-cg"])
def test_a_closure_that_lacks_its_blocks_factor_is_refused(method):
    run = Run(method)
    with run.optimizer.record(run.closure(0)):
        (run.closure(0)() / 2).backward()
    with pytest.raises(ValueError, match="with every factor"):
        run.optimizer.step()


def test_a_layer_that_thaws_inside_record_is_refused():
    run = Run("kfac")
    run.model.requires_grad_(False)
    with run.optimizer.record():
        run.model.requires_grad_(True)
        run.closure(0)().backward()
    with pytest.raises(ValueError, match="frozen when record"):
        run.optimizer.step()


def test_closure_that_keeps_state_is_named():
    model, x, y = oracles.classification(8)
    calls = itertools.count()
    with pytest.warns(RuntimeWarning, match="must not keep state") as caught:
        kf.NewtonCG(model).step(lambda: loss(model, x, y) + next(calls))
    assert caught[0].filename == __file__


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("noise", [0, 1])
def test_rejections_of_a_converged_run_are_quiet(dtype, noise):
    model, x = torch.nn.Linear(4, 2).to(dtype), torch.randn(16, 4).to(dtype)
    y = x @ torch.randn(4, 2).to(dtype) + noise * torch.randn(16, 2).to(dtype)
    opt, rejected = kf.NewtonCG(model), 0
    for _ in range(30):
        opt.step(lambda: F.mse_loss(model(x), y))
        rejected += opt.diagnostics.get("rejected", 0)
    assert rejected or not noise


def test_warm_start_keeps_the_state_of_blocks_that_record_nothing():
    model, x, y = oracles.classification(8)
    estimators = {"0.*": kf.ESTIMATORS["soap"](), "*": kf.ESTIMATORS["kfac"]()}
    opt, closure = kf.SecondOrder(model, estimators, lr=1e-3, damping=1e-2), partial(loss, model, x, y)
    for _ in range(3):
        opt.step(closure)
    vector = {"0.weight": torch.randn_like(model[0].weight)}
    before = opt.preconditioner.apply(vector)["0.weight"]
    opt.warm_start([closure])
    assert before.any()
    assert torch.equal(opt.preconditioner.apply(vector)["0.weight"], before)


@pytest.mark.parametrize("chunks", [1, 2])
@pytest.mark.parametrize("method", [torch.optim.SGD, kf.NewtonCG])
def test_operator_refuses_changed_weights(chunks, method):
    model, x, y = oracles.classification(8)
    closure = partial(loss, model, x, y)
    operator = kf.ggn(model, [closure] * chunks)
    operator.to_dense()
    closure().backward()
    method(model.parameters() if method is torch.optim.SGD else model).step(closure)
    with pytest.raises(RuntimeError, match="weights have changed"):
        operator.to_dense()


def test_forward_pass_that_writes_to_its_weights_is_no_change():
    model, x = torch.nn.Embedding(3, 3, max_norm=100.0), torch.arange(3)
    closure = partial(loss, model, x, x)
    before = closure()
    operator = kf.ggn(model, [closure] * 2)
    assert torch.equal(operator.to_dense(), operator.to_dense())
    assert kf.NewtonCG(model).step([closure] * 2) == before


def test_missing_double_backward_names_alternatives_that_work():
    model, x, y = oracles.classification(8)
    model[1] = torch.nn.Hardsigmoid()
    closure = partial(loss, model, x, y)
    for attempt in (lambda: kf.NewtonCG(model).step(closure), lambda: kf.ggn(model, closure) @ torch.ones(43)):
        with pytest.raises(NotImplementedError, match=r"hardsigmoid.*relu6.*KFAC"):
            attempt()
    for method in (kf.KFAC, kf.EKFAC, kf.KBFGS):
        opt = method(model)
        opt.step(closure)
        assert not opt.diagnostics["skipped"]


def test_a_rule_that_reads_no_rows_is_refused_for_layers():
    with pytest.raises(ValueError, match="only a fallback"):
        kf.Estimator(kf.Fisher(), kf.Kronecker(), by_kind={"norm": kf.Entrywise()})
