from functools import partial

import pytest
import torch
import torch.nn.functional as F

from loops.harness import Run, assert_nothing_active, assert_same_steps, every_method, needs_closure

accelerate = pytest.importorskip("accelerate")


@pytest.fixture
def accelerator():
    def reset():  # its settings are global
        accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
        accelerate.state.GradientState._reset_state()

    reset()
    yield partial(accelerate.Accelerator, cpu=True)
    reset()


def micro_batches(run, size):
    return [part for index in range(3) for part in zip(*(each.split(size) for each in run.batch(index)), strict=True)]


def loss(model, x, y):
    return F.cross_entropy(model(x), y)


@every_method
def test_accumulation_gives_the_steps_of_the_whole_batch(method, accelerator):
    run, accelerator = Run(method), accelerator(gradient_accumulation_steps=4)
    model, opt = accelerator.prepare(run.model, run.optimizer)
    for x, y in micro_batches(run, 2):
        closure = partial(loss, model, x, y)
        with accelerator.accumulate(model):
            with opt.record(closure) if needs_closure(method) else opt.record():
                accelerator.backward(closure())
            opt.step()
            opt.zero_grad()
    assert_nothing_active()
    assert_same_steps(run, Run(method).train(range(3)))
    assert opt.diagnostics == run.optimizer.diagnostics


def test_a_closure_works_unless_batches_would_be_dropped(accelerator):
    run = Run("kbfgs")
    run.model, run.optimizer = accelerator().prepare(run.model, run.optimizer)
    assert_same_steps(run.train(range(3)), Run("kbfgs").train(range(3)))

    run, accelerator = Run("soap"), accelerator(gradient_accumulation_steps=2)
    model, opt = accelerator.prepare(run.model, run.optimizer)
    with accelerator.accumulate(model):
        opt.step(run.closure(0))
    with accelerator.accumulate(model), pytest.raises(ValueError, match=r"opt\.record\(closure\)"):
        opt.step(run.closure(1))


def test_the_wrapper_of_another_optimizer_is_as_it_was(accelerator):
    opt = accelerator().prepare(torch.optim.SGD(Run("kfac").model.parameters()))
    assert not hasattr(opt, "record")
