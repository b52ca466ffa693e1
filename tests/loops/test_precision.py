from functools import partial

import pytest
import torch

import kfac_family as kf
from loops.harness import (
    Run,
    assert_identical,
    assert_same_steps,
    both_precisions,
    every_method,
    needs_closure,
    records_layers,
    tensors,
)


def cast(run, dtype, closure):
    def in_autocast():
        with torch.autocast(torch.device(run.device).type, dtype):
            return closure()

    return in_autocast


def scaled_step(run, scaler, closure, clear=None):
    (clear or run.optimizer.zero_grad)()
    run.backward(closure, scaler)
    scaler.step(run.optimizer)
    scaler.update()


def assert_kept_in_float32(run):
    assert {tensor.dtype for tensor in tensors(run.optimizer.state_dict())} <= {torch.float32}


def averages(run):
    blocks = run.optimizer.preconditioner.blocks if run.optimizer.preconditioner else ()
    return [moment for block in blocks for moment in block.rule.moments.values()]


def assert_near_full_precision(run, method, steps):
    full = Run(method, dtype=torch.float32, device=run.device).train(steps)
    for actual, expected in zip(averages(run), averages(full), strict=True):
        assert (actual - expected).norm() <= 0.1 * expected.norm()
    if not records_layers(method) and not needs_closure(method):
        return  # gradient moments scale every direction up to length 1, those of mere rounding errors too
    rounding = torch.finfo(run.dtype).eps * full.weights.norm()
    assert (run.weights - full.weights).norm() <= 0.2 * (full.weights - full.start).norm() + rounding


@every_method
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=["bfloat16", "float16"])
def test_autocast_inside_or_around_the_step_keeps_the_factors_in_float32(method, dtype, device):
    inside, around = (Run(method, dtype=torch.float32, device=device) for _ in range(2))
    inside.optimizer.step(cast(inside, dtype, inside.closure(0)))
    assert_near_full_precision(inside, method, [0])
    inside.optimizer.step(cast(inside, dtype, inside.closure(1)))
    with torch.autocast(device.type, dtype):
        around.train(range(2))
    assert_identical(around.state(), inside.state())
    assert_kept_in_float32(inside)


@every_method
def test_bfloat16_weights_have_float32_factors_also_after_loading(method, device):
    run = Run(method, dtype=torch.bfloat16, device=device).train([0])
    assert_kept_in_float32(run)
    assert_near_full_precision(run, method, [0])
    resumed = Run(method, dtype=torch.bfloat16, device=device).load(run.state())
    assert_identical(resumed.train([2]).state(), run.train([2]).state())


class Drift(kf.StepRule):
    """Every weight rises by 1e-4 in each step, after a trial if it `replays`."""

    def __init__(self, replays):
        self.needs = kf.Need.REPLAY if replays else kf.Need.NOTHING

    transient = ("needs",)

    def shape_update(self, step, update):
        update = {name: torch.full_like(each, 1e-4) for name, each in update.items()}
        if self.needs:
            step.change(update)
        return update


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=["bfloat16", "float16"])
@pytest.mark.parametrize("replays", [False, True])
@pytest.mark.parametrize("decay", [0.0, 2e-4])
def test_updates_under_the_weights_resolution_add_up(dtype, replays, decay, device):
    layer = torch.nn.Linear(2, 2, bias=False).to(device, dtype)
    torch.nn.init.ones_(layer.weight)
    opt = kf.KFAC(layer, weight_decay=decay, decoupled_weight_decay=True).replace(steps=[Drift(replays)])
    x, expected = torch.eye(2).to(device, dtype), 1.0
    for _ in range(200):
        opt.step(lambda: layer(x).float().square().mean())
        expected = (expected + 1e-4) * (1 - decay)
    assert abs(expected - 1) > 0.019
    assert torch.equal(layer.weight, torch.full((2, 2), expected).to(device, dtype))

    torch.nn.init.zeros_(layer.weight[0])  # what was left over belonged to the old value
    opt.step(lambda: layer(x).float().square().mean())
    assert torch.equal(layer.weight[0], torch.full((2,), 1e-4 * (1 - decay)).to(device, dtype))


@every_method
@both_precisions
def test_a_changing_loss_scale_changes_nothing(method, dtype, device):
    run = Run(method, dtype=dtype, device=device, exact=False)
    scaler = torch.amp.GradScaler(device.type, 4.0, growth_factor=16.0, growth_interval=1)
    for index in range(4):
        scaled_step(run, scaler, run.closure(index))
    assert scaler.get_scale() == 4 * 16**4
    assert_same_steps(run, Run(method, dtype=dtype, device=device, exact=False).train(range(4)), 1e-5)


@every_method
@pytest.mark.parametrize("clear", ["optimizer", "model"])
@pytest.mark.filterwarnings("error")
def test_a_step_that_the_scaler_skips_in_float16_leaves_no_trace(method, clear, device):
    run, unskipped = (Run(method, dtype=torch.float32, device=device, exact=False) for _ in range(2))
    zero_grad = partial(getattr(run, clear).zero_grad, set_to_none=False)
    scalers = [torch.amp.GradScaler(device.type, 2.0**10) for _ in range(2)]
    for index in range(3):
        before = run.weights
        scalers[0].scale(before), scalers[0].update(2.0**40)
        scaled_step(run, scalers[0], cast(run, torch.float16, run.closure(9)), zero_grad)
        assert scalers[0].get_scale() == 2.0**39
        assert torch.equal(run.weights, before)
        scalers[0].update(2.0**10)
        scaled_step(run, scalers[0], cast(run, torch.float16, run.closure(index)), zero_grad)
        scaled_step(unskipped, scalers[1], cast(unskipped, torch.float16, unskipped.closure(index)))
    assert_identical(run.state(), unskipped.state())


@every_method
def test_float16_with_a_scaler_follows_float32(method, device):
    run, scaler = Run(method, dtype=torch.float32, device=device), torch.amp.GradScaler(device.type, 2.0**12)
    for index in range(2):
        scaled_step(run, scaler, cast(run, torch.float16, run.closure(index)))
    assert_kept_in_float32(run)
    assert_near_full_precision(run, method, range(2))
