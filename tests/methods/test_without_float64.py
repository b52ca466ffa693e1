"""Apple's MPS, imitated on the CPU: it has no float64 and few factorisations."""

from functools import partial

import pytest
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

import kfac_family as kf
from loops.harness import METHODS, Mixed, Run, assert_identical

MISSING = {torch.linalg.eigh, torch.linalg.eigvalsh, torch.linalg.qr, torch.linalg.svd, torch.linalg.pinv}


class LikeMPS(TorchFunctionMode):
    """A tensor counts as on the device unless it comes from `.cpu()`. `.to(device)` takes it back."""

    def __init__(self):
        super().__init__()
        self.on_host = WeakIdKeyDictionary()

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func == Tensor.is_mps.__get__:
            return args[0] not in self.on_host
        result = func(*args, **kwargs)
        given = [each for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor)]
        hosted = any(each in self.on_host for each in given)
        if func is Tensor.cpu or (func is Tensor.to and isinstance(args[-1], torch.device)):
            result, hosted = result.detach(), func is Tensor.cpu
        elif hosted:
            assert all(each in self.on_host for each in given), f"{func} mixes devices"
        hosted |= kwargs.get("device") == "cpu"
        assert hosted or func not in MISSING, f"{func} is missing"
        for each in tree_leaves(result):
            if isinstance(each, Tensor) and hosted:
                self.on_host[each] = None
            elif isinstance(each, Tensor):
                assert each.dtype != torch.float64, f"{func} makes float64"
        return result


def assert_same_on_the_device(make):
    expected, actual = make().train(range(3)), make()
    closures = [actual.closure(index) for index in range(3)]
    with LikeMPS() as mps:
        for closure in closures:
            actual.optimizer.step(closure)
    assert_identical(actual.state(), expected.state())
    assert not any(
        tensor in mps.on_host
        for block in (actual.optimizer.preconditioner.blocks if actual.optimizer.preconditioner else ())
        for tensor in block.rule.inverses.values()
    )
    return actual


def composed_run(build):
    run = Run("kfac", Mixed, torch.float32)
    run.optimizer = build(run.model)
    return run


@pytest.mark.parametrize("method", METHODS)
def test_every_method_takes_the_same_steps(method):
    assert_same_on_the_device(partial(Run, method, Mixed, torch.float32))


@pytest.mark.parametrize("rule", [kf.SymmetricSeries, kf.LongSeries, kf.AdamEigenbasis])
def test_rules_that_refresh_an_eigenbasis_take_the_same_steps(rule):
    if rule is kf.AdamEigenbasis:
        estimator = kf.Estimator(kf.GradientMoments(), rule())
    else:
        estimator = kf.Estimator(kf.Fisher(), kf.Kronecker(), by_kind={"recurrent": rule()})
    assert_same_on_the_device(partial(composed_run, partial(kf.SecondOrder, estimator=estimator, lr=0.01, damping=0.1)))


def test_the_quadratic_model_and_adaptive_damping_take_the_same_steps():
    build = partial(
        kf.SecondOrder,
        estimator=kf.Estimator(kf.Fisher(), kf.Kronecker()),
        lr=1.0,
        damping=kf.LevenbergMarquardt(1.0),
        steps=[kf.QuadraticModel()],
        weight_decay=0.01,
    )
    assert_same_on_the_device(partial(composed_run, build))


def test_a_failed_factorisation_is_retried_in_float64():
    class OnlyInFloat64(kf.Cholesky):
        def invert(self, moment, damping):
            return super().invert(moment, damping) * (1 if moment.dtype == torch.float64 else torch.nan)

    estimator = kf.Estimator(kf.Fisher(), kf.Kronecker(OnlyInFloat64()))
    run = assert_same_on_the_device(
        partial(composed_run, partial(kf.SecondOrder, estimator=estimator, lr=0.01, damping=0.1))
    )
    assert {event for block in run.optimizer.preconditioner.blocks for event in block.events} == {"retried in float64"}
