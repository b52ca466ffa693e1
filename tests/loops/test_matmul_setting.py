"""The model multiplies as the user has set, and the optimizer in full precision."""

from contextlib import contextmanager, nullcontext
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import kfac_family as kf
from loops.harness import Run, assert_identical, every_method, seeded
from oracles import error

aten, backends = torch.ops.aten, torch.backends
PRODUCTS = {aten.mm, aten.bmm, aten.mv, aten.addmm, aten.addmm_, aten.baddbmm, aten.baddbmm_, aten.addmv}
LEVELS = [("generic", "all"), ("cuda", "all"), ("mkldnn", "all"), ("cuda", "matmul"), ("mkldnn", "matmul")]
medium, high, highest = (partial(torch.set_float32_matmul_precision, name) for name in ("medium", "high", "highest"))


def reset():
    highest()
    for level in LEVELS:
        torch._C._set_fp32_precision_setter(*level, "none")


@pytest.fixture(autouse=True)
def _reset_afterwards():
    yield
    reset()


def is_reduced():
    return not {backends.cuda.matmul.fp32_precision, backends.mkldnn.matmul.fp32_precision} <= {"none", "ieee"}


class Rounding(TorchDispatchMode):
    """Hardware that honours the setting. With `only_ours`, it spares the model's passes, forward and backward."""

    def __init__(self, only_ours=False):
        super().__init__()
        self.only_ours = only_ours

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.overloadpacket in PRODUCTS and is_reduced():
            in_model = Watched.running or torch._C._current_graph_task_id() != -1
            if not (self.only_ours and in_model):
                args = (*args[:-2], *(operand.bfloat16().to(operand.dtype) for operand in args[-2:]))
        return func(*args, **(kwargs or {}))


class Watched(nn.Sequential):
    """It notes the setting in each of its forward passes."""

    running = False

    def __init__(self):
        super().__init__(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4), nn.ZeroPad1d((0, 1)))
        self.reduced = []

    def forward(self, x):
        self.reduced.append(is_reduced())
        Watched.running = True
        try:
            return super().forward(x)
        finally:
            Watched.running = False


def closure_step(run, index):
    return run.optimizer.step(run.closure(index))


def recorded_step(run, index):
    run.optimizer.zero_grad()
    run.backward(run.closure(index))
    run.optimizer.step()


def warm_step(run, index):
    run.optimizer.warm_start([run.closure(7), run.closure(8)])
    closure_step(run, index)


@every_method
@pytest.mark.parametrize("step", [closure_step, recorded_step, warm_step])
def test_the_optimizer_never_rounds_and_every_forward_pass_does(method, step):
    def train(setting):
        setting()
        run = Run(method, Watched, torch.float32)
        with Rounding(only_ours=True):
            for index in range(2):
                step(run, index)
            ones = {name: torch.ones_like(tensor) for name, tensor in run.model.named_parameters()}
            return set(run.model.reduced), [
                run.state(),
                run.optimizer.preconditioner and run.optimizer.preconditioner.apply(ones),
            ]

    (_, expected), (reduced, actual) = train(highest), train(medium)
    assert reduced == {True}
    assert_identical(actual, expected)


@every_method
@pytest.mark.parametrize("step", [closure_step, recorded_step])
def test_the_gradient_is_that_of_plain_torch(method, step):
    run = Run(method, dtype=torch.float32)
    parameters = list(run.model.parameters())
    full = torch.autograd.grad(run.closure(0)(), parameters)
    medium()
    with Rounding():
        plain = torch.autograd.grad(run.closure(0)(), parameters)
        step(run, 0)
    assert not torch.equal(plain[0], full[0])
    assert_identical([parameter.grad for parameter in parameters], plain)


def test_both_gradients_of_a_secant_pair_are_rounded_alike():
    run, seen = Run("kbfgs", dtype=torch.float32), []

    def closure():
        hidden = run.model[:2](run.batch(0)[0])
        hidden.register_hook(lambda gradient: seen.append(is_reduced()))
        return F.cross_entropy(run.model[2](hidden), run.batch(0)[1])

    medium()
    run.optimizer.step(closure)
    assert seen == [True, True]


def test_a_replay_has_the_setting_of_the_recorded_block():
    run = Run("kbfgs", Watched, torch.float32)
    medium()
    run.backward(run.closure(0))
    highest()
    run.optimizer.step()
    assert run.model.reduced == [True] * 3  # the block, the check of its closure, and the secant pair
    assert not is_reduced()


@pytest.mark.parametrize("method", ["kfac", "kbfgs", "newton-cg"])
def test_checkpointing_recomputes_what_the_forward_pass_computed(method, device):
    run = Run(method, Watched, torch.float32, device)
    x, y = run.batch(0)
    medium()
    run.optimizer.step(lambda: F.cross_entropy(checkpoint(run.model, x, use_reentrant=False), y))
    assert len(run.model.reduced) > 2
    assert all(run.model.reduced)


@pytest.mark.parametrize(("made", "used"), [(medium, highest), (highest, medium)])
def test_an_operator_evaluates_the_model_as_when_it_was_made(made, used):
    model, x, y = seeded(Watched, torch.float32), torch.randn(8, 4), torch.randint(4, (8,))
    made()
    operator = kf.ggn(model, lambda: F.cross_entropy(checkpoint(model, x, use_reentrant=False), y))
    used()
    operator @ torch.ones(operator.shape[0])
    assert set(model.reduced) == {made is medium}


@pytest.mark.parametrize("chunks", [1, 2])
@pytest.mark.parametrize("make", [kf.hessian, kf.ggn, partial(kf.ggn, jacobians="stored"), kf.fisher])
def test_operators_are_exact_for_least_squares(make, chunks):
    model, x, y, v = nn.Linear(6, 1, bias=False), torch.randn(8, 6), torch.randn(8, 1), torch.randn(6)
    closures = [
        partial(lambda x, y: F.mse_loss(model(x), y), *part)
        for part in zip(x.chunk(chunks), y.chunk(chunks), strict=True)
    ]
    expected = x.T @ x @ v / 4
    medium()
    with Rounding():
        assert error(make(model, closures) @ v, expected) < 1e-6


def set_on(owner, name, value):
    return partial(setattr, owner, name, value)


SETTINGS = {
    "medium": [medium],
    "high": [high],
    "allow_tf32": [set_on(backends.cuda.matmul, "allow_tf32", True)],
    "cuda": [set_on(backends.cuda.matmul, "fp32_precision", "tf32")],
    "mkldnn": [set_on(backends.mkldnn.matmul, "fp32_precision", "bf16")],
    "inherited": [set_on(backends, "fp32_precision", "tf32")],
    "inherited by one": [set_on(backends, "fp32_precision", "bf16")],
    "own and inherited": [
        set_on(backends, "fp32_precision", "tf32"),
        set_on(backends.cuda.matmul, "fp32_precision", "tf32"),
    ],
    "mixed": [high, set_on(backends.mkldnn.matmul, "fp32_precision", "bf16")],
    "mixed again": [medium, set_on(backends.cuda.matmul, "allow_tf32", False)],
}


def shown():
    """What torch's getters show, now and as each level is cleared in turn."""
    getters = [torch.get_float32_matmul_precision, lambda: backends.cuda.matmul.allow_tf32]
    getters += [partial(torch._C._get_fp32_precision_getter, *level) for level in LEVELS]
    answers = []
    for level in [*LEVELS, LEVELS[0]]:
        for getter in getters:
            try:
                answers.append(getter())
            except RuntimeError:
                answers.append("raises")
        torch._C._set_fp32_precision_setter(*level, "none")
    return answers


@contextmanager
def restoring(name):
    for _ in range(2):
        expected = shown()
        reset()
        for apply in SETTINGS[name]:
            apply()
    yield
    assert shown() == expected


@pytest.mark.parametrize("name", SETTINGS)
@pytest.mark.parametrize("failing", [False, True])
def test_every_way_to_set_it_is_suspended_and_put_back_exactly(name, failing):
    run, inside = Run("kbfgs", Watched, torch.float32), []

    class Spy(kf.StepRule):
        def shape_signal(self, step):
            inside.append((is_reduced(), torch.get_float32_matmul_precision(), backends.cuda.matmul.allow_tf32))

    def closure():
        if failing and inside:
            raise KeyboardInterrupt
        return run.closure(0)()

    run.optimizer.recipe.rules.append(Spy())
    with restoring(name), pytest.raises(KeyboardInterrupt) if failing else nullcontext():
        run.optimizer.step(closure)
    assert inside == [(False, "highest", False)]
    assert all(run.model.reduced)


@pytest.mark.parametrize("setting", [medium, high])
def test_one_step_solves_least_squares_on_unstandardised_inputs(setting, device):
    """Weights of zero and small whole targets leave the model's own passes little to round."""
    model = nn.Linear(64, 64, bias=False).to(device)
    nn.init.zeros_(model.weight)
    x = (torch.randn(512, 64) + 5).bfloat16().float().to(device)
    y = torch.randint(-3, 4, (512, 64)).float().to(device)
    expected = torch.linalg.lstsq(x.double().cpu(), y.double().cpu()).solution.T
    optimizer = kf.KFAC.paper(model, lr=1, momentum=0, damping=1e-20, fisher="exact")
    setting()
    with Rounding() if device.type == "cpu" else nullcontext():
        optimizer.step(lambda: F.mse_loss(model(x), y))
    assert error(model.weight.detach().double().cpu(), expected) < 1e-3
