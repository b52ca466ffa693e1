"""Parameters that come late or are replaced, and buffers of every kind."""

import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import kfac_family as kf
from loops.harness import (
    Run,
    assert_identical,
    assert_same_steps,
    batch,
    build,
    every_method,
    mlp,
    seeded,
    through_a_file,
    weights,
)


def loss(model, index=0, rows=slice(None)):
    x, y = batch(index)
    return F.cross_entropy(model(x[rows]), y[rows])


def with_a_closure(opt, closure):
    opt.step(closure)


def recorded(opt, closure):
    opt.zero_grad()
    with opt.record(closure):
        closure().backward()
    opt.step()


def warm_started(opt, closure):
    opt.warm_start([closure])
    opt.step(closure)


both_loops = pytest.mark.parametrize("loop", [with_a_closure, recorded])


def lazy():
    return nn.Sequential(nn.LazyLinear(4, bias=False), nn.LazyBatchNorm1d(), nn.Tanh(), nn.LazyLinear(4))


@every_method
@pytest.mark.parametrize("loop", [with_a_closure, recorded, warm_started])
def test_lazy_modules_take_the_steps_of_ready_ones(method, loop):
    ready, model = seeded(lazy), seeded(lazy)
    torch.manual_seed(0)
    ready.eval()(batch(0)[0])
    for each in (ready.train(), model):
        opt = build(method, each)
        opt.load_state_dict(through_a_file(opt.state_dict()))
        torch.manual_seed(0)
        for index in range(2):
            loop(opt, partial(loss, each, index))
    assert_identical(model.state_dict(), ready.state_dict())


@both_loops
def test_lazy_modules_do_not_shift_the_random_numbers_of_a_replay(loop):
    model, seen = seeded(lambda: lazy().append(nn.Dropout())), []
    loop(kf.KBFGS(model, lr=1e-14), lambda: seen.append(loss(model)) or seen[-1])
    torch.testing.assert_close(seen[-1], seen[-2])


def test_a_lazy_model_resumes_and_may_keep_a_branch_unused():
    def make():
        return nn.ModuleList([lazy(), nn.LazyLinear(2)])

    model, other = seeded(make), seeded(make)
    opt, resumed = kf.KFAC(model), kf.KFAC(other)
    assert "not used yet" in opt.summary()
    opt.step(partial(loss, model[0]))
    with pytest.raises(kf.CheckpointError, match="still lazy"):
        resumed.load_state_dict(opt.state_dict())
    other[0].load_state_dict(model[0].state_dict())
    resumed.load_state_dict(opt.state_dict())
    for each, optimizer in (model, opt), (other, resumed):
        optimizer.step(partial(loss, each[0], 1))
    assert torch.equal(weights(model[0]), weights(other[0]))


@every_method
@pytest.mark.parametrize("loop", [with_a_closure, recorded, warm_started])
def test_an_optimizer_from_the_meta_device_is_refused(method, loop):
    with torch.device("meta"):
        model = mlp()
        opt = build(method, model)
    model.load_state_dict(seeded().state_dict(), assign=True)
    with pytest.raises(ValueError, match="build the optimizer after"):
        loop(opt, partial(loss, model))


REPLACEMENTS = {
    "all": lambda model: model.load_state_dict(seeded().state_dict(), assign=True),
    "one": lambda model: model.load_state_dict({"2.bias": torch.zeros(4).double()}, strict=False, assign=True),
    "a layer": lambda model: model.__setitem__(2, nn.Linear(4, 4).double()),
    "weight norm": lambda model: nn.utils.weight_norm(model[0]),
}


@pytest.mark.parametrize("method", ["kfac", "kbfgs", "newton-cg", "soap"])
@pytest.mark.parametrize("replacement", REPLACEMENTS)
@pytest.mark.filterwarnings("ignore::FutureWarning")
@both_loops
def test_replaced_parameters_are_refused(method, replacement, loop):
    run = Run(method).train([0])
    REPLACEMENTS[replacement](run.model)
    with pytest.raises(ValueError, match="since been replaced"):
        loop(run.optimizer, run.closure(1))


def test_a_stale_gradient_does_not_hide_a_replacement():
    run = Run("soap").train([0])
    REPLACEMENTS["all"](run.model)
    run.closure(1)().backward()
    with pytest.raises(ValueError, match="since been replaced"):
        run.optimizer.step()


def test_changes_that_keep_the_parameters_are_allowed():
    run = Run("kfac").train([0])
    run.model[1], run.model[0] = nn.Tanh(), nn.Sequential(run.model[0])
    assert_same_steps(run.train([1]), Run("kfac").train([0, 1]))


@every_method
def test_the_default_device_does_not_matter(method):
    run = Run(method, exact=False)
    closures = [run.closure(index) for index in range(3)]
    with torch.device("meta"):
        run.optimizer = build(method, run.model, exact=False)
        for closure in closures:
            run.optimizer.step(closure)
    assert_same_steps(run, Run(method, exact=False).train(range(3)))


class Constants(nn.Module):
    def __init__(self, as_buffers):
        super().__init__()
        with torch.inference_mode():
            frozen = torch.ones(4, dtype=torch.float64)
        line, eye = torch.arange(11.0, dtype=torch.float64) / 10, torch.eye(8, dtype=torch.float64)
        tensors = {"expanded": line[:4].expand(8, 4), "windows": line.unfold(0, 4, 1), "frozen": frozen}
        for name, tensor in (tensors | {"coo": eye.to_sparse(), "csr": eye.to_sparse_csr()}).items():
            (self.register_buffer if as_buffers else partial(setattr, self))(name, tensor)

    def forward(self, x):
        return self.csr @ (self.coo @ (x + self.expanded + self.windows + self.frozen))


@pytest.mark.parametrize("method", ["kfac", "kbfgs", "newton-cg"])
@pytest.mark.filterwarnings("ignore:Sparse")
@both_loops
def test_buffers_of_any_layout_act_as_constants(method, loop):
    models = [seeded().insert(0, Constants(as_buffers)) for as_buffers in (True, False)]
    for model in models:
        opt = build(method, model)
        with pytest.raises(ZeroDivisionError):
            loop(opt, lambda: 1 / 0)
        loop(opt, partial(loss, model))
    assert torch.equal(*map(weights, models))


class Average(nn.Module):
    """Divides by a running mean, which it has just changed in place, replaced, or set for the first time."""

    def __init__(self, how):
        super().__init__()
        self.register_buffer("mean", None if how == "late" else torch.ones(4))
        self.how, self.calls = how, 0

    def forward(self, x):
        now, self.calls = x.detach().abs().mean(0) + self.calls, self.calls + 1
        if self.how == "in place":
            self.mean.lerp_(now, 0.5)
        else:
            self.mean = 2 * now if self.mean is None else self.mean.lerp(now, 0.5)
        return x / self.mean


def normalised(wrap):
    model = mlp()
    wrap(model[0])
    return model


STATEFUL = {
    "spectral hook": partial(normalised, nn.utils.spectral_norm),
    "spectral parametrization": partial(normalised, nn.utils.parametrizations.spectral_norm),
    **{how: lambda how=how: mlp().insert(1, Average(how)) for how in ("in place", "replaced", "late")},
}
ROWS = [slice(3), slice(3, 8)]


@pytest.mark.parametrize("method", ["kbfgs", "newton-cg", "newton-cg-paper"])
@pytest.mark.parametrize("kind", STATEFUL)
@pytest.mark.parametrize("loop", ["closure", "record", "chunks", "blocks"])
def test_replays_start_from_the_same_buffers_which_advance_once(method, kind, loop):
    model, plain = seeded(STATEFUL[kind]), seeded(STATEFUL[kind])
    parts = ROWS if loop in ("chunks", "blocks") else [slice(None)]
    opt, seen = build(method, model, lr=1e-13), [[] for _ in parts]
    closures = [
        lambda rows=rows, own=own: own.append(loss(model, 0, rows)) or own[-1]
        for rows, own in zip(parts, seen, strict=True)
    ]
    for closure in closures if loop in ("record", "blocks") else ():
        with opt.record(closure):
            closure().backward()
    opt.step(None if loop in ("record", "blocks") else closures)
    for rows, own in zip(parts, seen, strict=True):
        assert len(own) > 1
        torch.testing.assert_close(torch.stack(own), loss(plain, 0, rows).expand(len(own)), rtol=0, atol=1e-9)
    torch.testing.assert_close(list(model.buffers()), list(plain.buffers()))


@pytest.mark.parametrize("kind", STATEFUL)
@pytest.mark.parametrize("parts", [[slice(8)], ROWS], ids=["whole", "chunks"])
def test_operators_see_the_buffers_of_their_first_evaluation(kind, parts):
    model, plain = seeded(STATEFUL[kind]), seeded(STATEFUL[kind])
    before, vector = copy.deepcopy(list(model.buffers())), torch.randn_like(weights(model))
    operator = kf.hessian(model, [partial(loss, model, 0, rows) for rows in parts])
    expected = 0
    for rows in parts:
        value = loss(plain, 0, rows) * len(range(8)[rows]) / 8
        gradient = nn.utils.parameters_to_vector(torch.autograd.grad(value, [*plain.parameters()], create_graph=True))
        expected += torch.cat(
            [each.flatten() for each in torch.autograd.grad(gradient @ vector, [*plain.parameters()])]
        )
    torch.testing.assert_close(operator @ vector, expected)
    assert_identical(list(model.buffers()), before)
    loss(model, 1)
    torch.testing.assert_close(operator @ vector, expected)
