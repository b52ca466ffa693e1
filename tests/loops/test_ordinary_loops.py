import copy
import gc
import io
import random
import weakref
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.checkpoint import checkpoint

import kfac_family as kf
from loops.harness import (
    METHODS,
    Run,
    assert_identical,
    assert_nothing_active,
    assert_same_steps,
    build,
    every_method,
    needs_closure,
    noisy,
    records_layers,
    tensors,
)

closure_methods = pytest.mark.parametrize("method", [name for name in METHODS if needs_closure(name)])


def with_backward(run, closure):
    def self_contained():
        run.optimizer.zero_grad()
        loss = closure()
        loss.backward()
        return loss

    run.optimizer.step(self_contained)


def recorded(run, closure):
    run.optimizer.zero_grad()
    run.backward(closure)
    run.optimizer.step()


def all_inside_record(run, closure):
    with run.optimizer.record(closure):
        loss = closure()
        run.optimizer.zero_grad(set_to_none=False)
        loss.backward()
        run.optimizer.step()


def after_an_abandoned_pass(run, closure):
    run.backward(run.closure(99))
    run.model.zero_grad(set_to_none=False)
    run.backward(closure)
    run.optimizer.step()


def beside_other_forward_passes(run, closure):
    def with_target():
        run.model(run.batch(99)[0]).detach()
        with torch.no_grad():
            run.closure(98)()
        return closure()

    run.optimizer.step(with_target)


def under_no_grad(run, closure):
    with torch.no_grad():
        run.optimizer.step(closure)


@every_method
@pytest.mark.parametrize(
    "loop",
    [with_backward, recorded, all_inside_record, after_an_abandoned_pass, beside_other_forward_passes, under_no_grad],
)
def test_every_style_of_loop_takes_the_same_steps(method, loop, device):
    runs = [Run(method, device=device, exact=False).measuring_every(2) for _ in range(2)]
    for index in range(3):
        loop(runs[0], runs[0].closure(index))
    assert_same_steps(runs[0], runs[1].train(range(3)), 1e-12)
    assert_nothing_active()


@closure_methods
def test_a_method_that_needs_a_closure_says_so_at_once(method):
    run = Run(method)
    with pytest.raises(ValueError, match=r"needs a closure.*opt\.step\(closure\)"):
        run.optimizer.record()
    run.closure(0)().backward()
    with pytest.raises(ValueError, match="needs a closure"):
        run.optimizer.step()
    assert torch.equal(run.weights, run.start)


@pytest.mark.parametrize("method", [name for name in METHODS if not needs_closure(name)])
def test_a_loop_without_record_works_or_says_what_to_add(method):
    run = Run(method)
    for index in range(3):
        run.optimizer.zero_grad()
        run.closure(index)().backward()
        if records_layers(method):
            with pytest.raises(ValueError, match=r"with opt\.record\(\)"):
                run.optimizer.step()
            run.optimizer.zero_grad()
            with run.optimizer.record():
                run.closure(index)().backward()
        run.optimizer.step()
    assert_same_steps(run, Run(method).train(range(3)))


@every_method
def test_a_wrong_closure_is_explained(method):
    run = Run(method)
    x, y = run.batch(0)
    for closure, message in [
        (run.loss(x, y), "A closure is a function"),
        (lambda: run.loss(x, y).item(), "no graph"),
        (lambda: run.model(x), "one number"),
        ([], "empty"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            run.optimizer.step(closure)
    assert_identical(run.state(), Run(method).state())


@every_method
@pytest.mark.parametrize(
    "schedule",
    [
        partial(lr_scheduler.CosineAnnealingLR, T_max=3),
        partial(lr_scheduler.LambdaLR, lr_lambda=lambda step: step / 3),
        lambda optimizer: lr_scheduler.OneCycleLR(
            optimizer, optimizer.defaults["lr"], 6, cycle_momentum="momentum" in optimizer.defaults
        ),
    ],
    ids=["cosine", "from zero", "one cycle"],
)
@pytest.mark.filterwarnings("error")
def test_a_scheduler_sets_the_one_learning_rate(method, schedule):
    scheduled, by_hand = Run(method), Run(method, lr=123.0)
    scheduler = schedule(scheduled.optimizer)
    for index in range(4):
        group, before = scheduled.optimizer.param_groups[0], scheduled.weights
        by_hand.optimizer.param_groups[0].update({name: group[name] for name in ("lr", "momentum") if name in group})
        scheduled.train([index]), by_hand.train([index])
        assert group["lr"] > 0 or torch.equal(scheduled.weights, before)
        scheduler.step()
    assert_same_steps(scheduled, by_hand, 1e-14)


@every_method
def test_groups_have_their_own_rate_and_decay(method):
    def groups(decay):
        return lambda model: [
            {"params": model[0].parameters(), "lr": 0.0},
            {"params": model[2].parameters(), "lr": 0.01, "weight_decay": decay, "decoupled_weight_decay": True},
        ]

    run, by_hand = Run(method, groups=groups(5.0)), Run(method, groups=groups(0.0))
    for index in range(3):
        run.train([index]), by_hand.train([index])
        for parameter in by_hand.model[2].parameters() if not by_hand.optimizer.diagnostics["rejected"] else ():
            parameter.detach().mul_(1 - 0.01 * 5.0)
    assert_same_steps(run, by_hand)
    assert torch.equal(run.weights[:20], run.start[:20])


class Spy(kf.StepRule):
    transient = ("gradient",)

    def shape_signal(self, step):
        self.gradient = torch.cat([tensor.flatten() for tensor in step.signal.values()])


def spied(run):
    run.optimizer.recipe.rules.insert(0, spy := Spy())
    return spy


def true_gradient(run, loss):
    return torch.cat([part.flatten() for part in torch.autograd.grad(loss, list(run.model.parameters()))])


@every_method
def test_a_group_added_later_has_its_own_l2_term(method):
    run = Run(method, groups=lambda model: model[0].parameters()).train([0])
    assert torch.equal(run.weights[20:], run.start[20:])
    run.optimizer.add_param_group({"params": run.model[2].parameters(), "weight_decay": 0.3})
    spy, expected = spied(run), true_gradient(run, run.closure(1)() + 0.15 * _squares(run.model[2]))
    run.train([1])
    torch.testing.assert_close(spy.gradient, expected)
    assert not torch.equal(run.train([2, 3]).weights[20:], run.start[20:])


def _squares(module):
    return sum(parameter.square().sum() for parameter in module.parameters())


@every_method
@pytest.mark.parametrize("inside_closure", [False, True])
def test_the_clipped_gradient_is_the_one_preconditioned(method, inside_closure):
    run = Run(method).train([0])
    spy, gradient = spied(run), true_gradient(run, run.closure(1)())
    clip = partial(nn.utils.clip_grad_norm_, list(run.model.parameters()), 0.01)

    def closure():
        loss = run.closure(1)()
        loss.backward()
        clip()
        return loss

    run.optimizer.zero_grad()
    if not inside_closure:
        run.backward(run.closure(1))
        clip()
    run.optimizer.step(closure if inside_closure else None)
    torch.testing.assert_close(spy.gradient, gradient * 0.01 / (gradient.norm() + 1e-6))


def as_chunks(run, parts):
    run.optimizer.step([partial(run.loss, x, y) for x, y in parts])


def as_blocks(run, parts):
    run.optimizer.zero_grad()
    for x, y in parts:
        run.backward(lambda x=x, y=y: run.loss(x, y) * len(x) / 8)
    run.optimizer.step()


def in_one_block(run, parts):
    run.optimizer.zero_grad()
    with run.optimizer.record(lambda: sum(run.loss(x, y) * len(x) / 8 for x, y in parts)):
        for x, y in parts:
            (run.loss(x, y) * len(x) / 8).backward()
    run.optimizer.step()


@every_method
@pytest.mark.parametrize(
    ("accumulate", "dtype"),
    [(as_chunks, torch.float32), *((loop, torch.float64) for loop in (as_chunks, as_blocks, in_one_block))],
)
def test_micro_batches_of_3_and_5_are_one_batch_of_8(method, accumulate, dtype, device):
    run = Run(method, dtype=dtype, device=device)
    for index in range(3):
        accumulate(run, list(zip(*(tensor.split([3, 5]) for tensor in run.batch(index)), strict=True)))
    assert_same_steps(run, Run(method, dtype=dtype, device=device).train(range(3)))


@every_method
@pytest.mark.filterwarnings("error")
def test_a_micro_batch_with_every_label_ignored_adds_nothing(method):
    run = Run(method)
    for index in range(3):
        run.optimizer.zero_grad()
        x, y = run.batch(index)
        run.backward(partial(run.loss, x, y))
        run.backward(partial(run.loss, x + 1, torch.full_like(y, -100)))
        run.optimizer.step()
    assert_same_steps(run, Run(method).train(range(3)))


def draws(device):
    return torch.rand((), device=device).item(), random.random(), np.random.rand()


def seed_everything():
    torch.manual_seed(1), random.seed(1), np.random.seed(1)


@every_method
@pytest.mark.parametrize(
    "loop", [lambda run, closure: run.optimizer.step(closure), recorded], ids=["closure", "record"]
)
def test_replays_see_the_same_random_numbers_and_statistics_advance_once(method, loop, device):
    run, seen = Run(method, noisy, device=device, exact=False), []
    plain = copy.deepcopy(run.model)

    def closure():
        seen.append(draws(device))
        return run.closure(0)()

    seed_everything()
    loop(run, closure)
    after = draws(device)
    seed_everything()
    assert set(seen) == {draws(device)}
    plain(run.batch(0)[0])
    assert after == draws(device)
    assert_identical(list(run.model.buffers()), list(plain.buffers()))
    assert len(seen) > 1 or not needs_closure(method)


@every_method
def test_the_model_carries_nothing_and_other_passes_change_nothing(method):
    def saved(model):
        torch.save(model, file := io.BytesIO())
        return file.getvalue()

    run, other = Run(method), Run(method, noisy)
    size = len(saved(run.model))
    for index in range(3):
        run.train([index]), other.train([index + 10])
        run.closure(20)().backward()
        with torch.inference_mode():
            run.closure(21)()
        copy.deepcopy(run.model)(run.batch(22)[0]).sum().backward()
    assert len(saved(run.model)) == size
    assert_identical(run.state(), Run(method).train(range(3)).state())


@pytest.mark.parametrize("method", [name for name in METHODS if not needs_closure(name)])
def test_two_optimizers_record_one_scaled_backward_pass(method):
    run, twin, scaler = Run(method), Run(method), torch.amp.GradScaler("cpu")
    halves, twins = ([build(method, layer) for layer in each.model[::2]] for each in (run, twin))
    for index in range(3):
        run.model.zero_grad(), twin.model.zero_grad()
        with halves[0].record(), halves[1].record():
            scaler.scale(run.closure(index)()).backward()
        for optimizer in halves:
            scaler.step(optimizer)
        scaler.update()
        for optimizer in twins:
            with optimizer.record():
                twin.closure(index)().backward(inputs=optimizer.param_groups[0]["params"])
        for optimizer in twins:
            optimizer.step()
    assert_same_steps(run, twin)


def test_the_blocks_of_two_optimizers_may_end_in_any_order():
    run, twin = Run("kfac"), Run("kfac")
    halves, twins = ([build("kfac", layer) for layer in each.model[::2]] for each in (run, twin))
    with halves[0].record(), halves[1].record():
        run.closure(0)().backward()
        for optimizer in halves:
            optimizer.step()
    assert_nothing_active()
    with twins[0].record(), twins[1].record():
        twin.closure(0)().backward()
    for optimizer in twins:
        optimizer.step()
    assert_same_steps(run, twin)


class Segments(nn.Module):
    def __init__(self, wrap=lambda function, x: function(x)):
        super().__init__()
        self.first, self.last, self.wrap = nn.Linear(4, 4), nn.Linear(4, 4), wrap
        self.rnn, self.attention = nn.LSTM(2, 2, batch_first=True), nn.MultiheadAttention(2, 1, batch_first=True)

    def middle(self, x):
        x = F.dropout(self.rnn(x.view(-1, 2, 2))[0], 0.1) + x.view(-1, 2, 2)
        return (x + self.attention(x, x, x, need_weights=False)[0]).flatten(1)

    def forward(self, x):
        return self.last(self.wrap(self.middle, self.first(x)))


@every_method
def test_non_reentrant_checkpointing_gives_the_steps_of_the_plain_model(method, device):
    options = {"exact": False, "device": device}
    run = Run(method, partial(Segments, partial(checkpoint, use_reentrant=False)), **options).train(range(2))
    assert_same_steps(run, Run(method, Segments, **options).train(range(2)), 1e-6)


@every_method
@pytest.mark.parametrize("plain_steps", [0, 1])
def test_reentrant_checkpointing_works_or_says_what_to_change(method, plain_steps):
    run = Run(method, Segments, exact=False).train(range(plain_steps))
    run.model.wrap = partial(checkpoint, use_reentrant=True)
    if records_layers(method) or needs_closure(method):
        with pytest.raises(ValueError, match="use_reentrant=False"):
            run.train(range(plain_steps, 100))
    else:
        assert_same_steps(run.train(range(plain_steps, 2)), Run(method, Segments, exact=False).train(range(2)))


@every_method
def test_a_compiled_model_takes_the_steps_of_the_plain_one(method, device):
    run, plain = Run(method, device=device), Run(method, device=device)
    run.model = torch.compile(run.model, backend="aot_eager")
    run.optimizer = build(method, run.model)
    for each in (run, plain):
        each.measuring_every(2).train(range(4))
    assert_same_steps(run, plain)
    plain.optimizer.load_state_dict(run.optimizer.state_dict())


def test_steps_without_statistics_run_the_compiled_code():
    run, calls = Run("kfac", statistics=3), []

    def backend(graph, inputs):
        return lambda *args: calls.append(run.optimizer.recipe.steps) or graph(*args)

    run.model = torch.compile(run.model, backend=backend)
    run.train(range(6))
    assert calls == [1, 2, 4, 5]


@every_method
@pytest.mark.parametrize(
    ("kind", "in_backward"), [(KeyboardInterrupt, False), (RuntimeError, True)], ids=["forward", "backward"]
)
def test_an_exception_in_any_evaluation_leaves_a_whole_step(method, kind, in_backward):
    run = Run(method, noisy, exact=False).train([0])
    before = run.state()

    def fail(gradient=None):
        nonlocal left
        if (left := left - 1) < 0:
            raise kind

    def closure():
        x, y = run.batch(1)
        outputs = run.model(x)
        outputs.register_hook(fail) if in_backward else fail()
        return F.cross_entropy(outputs, y)

    for allowed in (0, 1, 2, 3, 5, 10**9):
        left = allowed
        try:
            torch.manual_seed(1)
            run.optimizer.step(closure)
            break
        except kind:
            assert_nothing_active()
            assert_identical(run.state(), before)
    assert allowed > 0
    assert_identical(run.state(), Run(method, noisy, exact=False).train([0, 1]).state())


@every_method
def test_an_exception_in_record_leaves_no_trace(method):
    run = Run(method, noisy)

    def interrupted():
        with run.optimizer.record(run.closure(9)):
            run.closure(9)().backward()
            raise KeyboardInterrupt

    for index in range(3):
        with pytest.raises(KeyboardInterrupt):
            interrupted()
        assert_nothing_active()
        torch.manual_seed(index)
        recorded(run, run.closure(index))
    plain = Run(method, noisy).train(range(3))
    assert_same_steps(run, plain)
    torch.testing.assert_close(list(run.model.buffers()), list(plain.model.buffers()))


@every_method
@pytest.mark.parametrize("moved", [False, True])
def test_ctrl_c_while_the_weights_move_keeps_weights_and_state_together(method, moved, monkeypatch):
    run, commit = Run(method).train([0, 1]), kf.Step.commit

    def interrupted(*arguments):
        if moved:
            commit(*arguments)
        raise KeyboardInterrupt

    expected = Run(method).train([0, 1, 2] if moved else [0, 1])
    if moved and expected.optimizer.diagnostics["rejected"]:
        expected = Run(method).train([0, 1])
    monkeypatch.setattr(kf.Step, "commit", interrupted)
    with pytest.raises(KeyboardInterrupt):
        run.train([2])
    assert_identical(run.state(), expected.state())


@pytest.fixture
def no_collector():
    gc.disable()
    yield
    gc.enable()


@every_method
@pytest.mark.usefixtures("no_collector")
@pytest.mark.parametrize(
    "loop", [lambda run, closure: run.optimizer.step(closure), recorded], ids=["closure", "record"]
)
def test_a_step_keeps_no_activation_and_an_optimizer_is_freed_with_its_last_reference(method, loop):
    run, held = Run(method), []
    run.model[1].register_forward_hook(
        lambda module, inputs, output: held.append(weakref.ref(output.untyped_storage()))
    )
    for index in range(2):
        loop(run, run.closure(index))
    assert all(reference() is None for reference in held)
    state = [weakref.ref(tensor) for tensor in tensors(run.optimizer.state_dict())]
    run.optimizer = None
    assert all(reference() is None for reference in state)


def live_objects():
    gc.collect()
    objects = gc.get_objects()
    return len(objects), sum(each.untyped_storage().nbytes() for each in objects if type(each) is torch.Tensor)


@pytest.mark.slow
@every_method
def test_memory_is_flat_over_500_steps_and_50_optimizers(method):
    run = Run(method, exact=False).train(range(128))
    objects, size = live_objects()
    for _ in range(50):
        build(method, run.model, lr=0.0).step(run.closure(0))
    run.train(range(128, 640))
    later_objects, later_size = live_objects()
    assert later_objects - objects < 50
    assert later_size - size < 500


@pytest.mark.parametrize("method", ["kfac", "shampoo", "soap", "muon"])
def test_a_step_may_be_taken_in_inference_mode(method):
    runs = Run(method), Run(method)
    for index in range(3):
        for run, mode in zip(runs, (torch.no_grad, torch.inference_mode), strict=True):
            run.optimizer.zero_grad()
            run.backward(run.closure(index))
            with mode():
                run.optimizer.step()
    assert_identical(*(run.train([3]).state() for run in runs))
