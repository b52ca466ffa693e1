import runpy
from contextlib import contextmanager, nullcontext
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from loops.harness import (
    EXAMPLES,
    Run,
    accuracy_in,
    assert_identical,
    assert_nothing_active,
    assert_same_steps,
    build,
    every_method,
    needs_closure,
    noisy,
    seeded,
    weights,
)

lightning = pytest.importorskip("lightning")
from lightning.pytorch.plugins import MixedPrecision  # noqa: E402

from kfac_family.integrations.lightning import SecondOrderCallback  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")
with_and_without_replays = pytest.mark.parametrize("method", ["kfac", "kbfgs", "newton-cg"])


class Module(lightning.LightningModule):
    def __init__(self, run, method):
        super().__init__()
        self.net, self.method, self.failing = run.model, method, None

    def training_step(self, batch, batch_idx):
        if batch_idx == self.failing:
            raise InterruptedError
        x, y, seed = batch
        torch.manual_seed(seed)
        self.log("batches", 1.0, reduce_fx="sum", on_epoch=True, on_step=False)
        return F.cross_entropy(self.net(x), y)

    def configure_optimizers(self):
        return build(self.method, self, exact=False)


def trainer(callback=True, **options):
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    callbacks = [SecondOrderCallback()] if callback else []
    return lightning.Trainer(**{"accelerator": "cpu", "max_epochs": 1} | quiet | options, callbacks=callbacks)


def fit(run, method, batches, resume=None, **options):
    fitting = trainer(**options)
    fitting.fit(Module(run, method), iter_of(run, batches), ckpt_path=resume)
    assert_nothing_active()
    return fitting


def iter_of(run, batches):
    return torch.utils.data.DataLoader([(*run.batch(index), index) for index in batches], batch_size=None)


def plain_loop(run, steps, accumulate=1, clip=torch.inf, dtype=None, scaler=None):
    scaler = scaler or torch.amp.GradScaler("cpu", enabled=False)

    def loss(index):
        torch.manual_seed(index)
        with torch.autocast("cpu", dtype, enabled=dtype is not None):
            return run.closure(index)() / accumulate

    for step in range(steps):
        run.optimizer.zero_grad()
        for index in range(step * accumulate, (step + 1) * accumulate):
            run.backward(partial(loss, index), scaler)
        scaler.unscale_(run.optimizer)
        torch.nn.utils.clip_grad_norm_(run.model.parameters(), clip)
        scaler.step(run.optimizer)
        scaler.update()
    return run


@every_method
def test_the_trainer_needs_no_callback_to_take_the_plain_steps(method):
    run = Run(method, noisy)
    fit(run, method, range(3), callback=False)
    assert_identical(run.model.state_dict(), Run(method, noisy, exact=False).train(range(3)).model.state_dict())


@every_method
def test_accumulation_and_clipping_give_the_steps_of_a_plain_loop(method):
    run = Run(method, noisy)
    fitted = fit(run, method, range(6), accumulate_grad_batches=2, gradient_clip_val=0.2)
    plain = plain_loop(Run(method, noisy, exact=False), 3, accumulate=2, clip=0.2)
    assert_same_steps(run, plain)
    assert_identical(list(run.model.buffers()), list(plain.model.buffers()))
    assert fitted.callback_metrics["batches"] == 6


def test_accumulation_without_the_callback_is_refused():
    with pytest.raises(ValueError, match="SecondOrderCallback"):
        fit(Run("soap"), "soap", range(2), callback=False, accumulate_grad_batches=2)


@with_and_without_replays
@pytest.mark.parametrize("precision", ["bf16-mixed", "16-mixed"])
def test_mixed_precision_gives_the_steps_of_a_plain_loop(method, precision):
    def scaler():  # so large that it skips the first step
        return torch.amp.GradScaler("cpu", 2.0**30, backoff_factor=2.0**-20) if precision == "16-mixed" else None

    run, plain = (Run(method, dtype=torch.float32, exact=False) for _ in range(2))
    plugin = MixedPrecision(precision, "cpu", scaler())
    fitted = fit(run, method, range(6), plugins=[plugin], accumulate_grad_batches=2)
    plain_loop(plain, 3, 2, dtype=torch.float16 if scaler() else torch.bfloat16, scaler=scaler())
    assert fitted.optimizers[0].recipe.steps == (2 if scaler() else 3)
    assert_same_steps(run, plain, 1e-5)


@with_and_without_replays
def test_the_trainers_checkpoint_resumes_exactly(method, tmp_path):
    fit(Run(method), method, range(2)).save_checkpoint(tmp_path / "last.ckpt")
    fit(resumed := Run(method), method, range(2), resume=tmp_path / "last.ckpt", max_epochs=2)
    assert torch.equal(resumed.weights, Run(method, exact=False).train([0, 1, 0, 1]).weights)


def test_an_exception_leaves_nothing_active():
    run = Run("kfac")
    module = Module(run, "kfac")
    module.failing = 2
    with pytest.raises(InterruptedError):
        trainer(accumulate_grad_batches=2).fit(module, iter_of(run, range(4)))
    assert_nothing_active()


@with_and_without_replays
@pytest.mark.parametrize("callback", [False, True])
def test_a_training_step_that_returns_none_skips_its_batch(method, callback):
    class Skipping(Module):
        def training_step(self, batch, batch_idx):
            return super().training_step(batch, batch_idx) if batch_idx % 2 else None

    run = Run(method)
    trainer(callback).fit(Skipping(run, method), iter_of(run, range(4)))
    assert_same_steps(run, Run(method, exact=False).train([1, 3]))


class Manual(lightning.LightningModule):
    """Runs `loop(module, optimizers, backward, x, y, index)`, which a plain loop can run too."""

    def __init__(self, net, optimizers, loop):
        super().__init__()
        self.net, self.make, self.loop, self.automatic_optimization = net, optimizers, loop, False

    def training_step(self, batch, batch_idx):
        self.loop(self, self.optimizers(), *batch)

    def configure_optimizers(self):
        return self.make(self.net)


def fit_manually(run, method, loop, batches=3, **options):
    module = Manual(run.model, partial(build, method, exact=False), loop)
    try:
        trainer(**options).fit(module, iter_of(run, range(batches)))
    finally:
        assert_nothing_active()
    return run


def bare(module, opt, x, y, index):
    opt.zero_grad()
    module.manual_backward(F.cross_entropy(module.net(x), y))
    opt.step()


def with_a_closure(module, opt, x, y, index):
    def closure():
        opt.zero_grad()
        module.manual_backward(loss := F.cross_entropy(module.net(x), y))
        return loss

    opt.step(closure)


def with_a_loss(module, opt, x, y, index):
    opt.step(lambda: F.cross_entropy(module.net(x), y))


def accumulating(module, opt, x, y, index, record=True):
    def closure():
        return F.cross_entropy(module.net(x), y) / 2

    with opt.record(closure) if record else nullcontext():
        module.manual_backward(closure())
    if index % 2:
        opt.step()
        opt.zero_grad()


@every_method
def test_manual_optimization_accumulates_or_says_what_to_write(method):
    plain = plain_loop(Run(method, exact=False), 2, accumulate=2)
    assert_same_steps(fit_manually(Run(method), method, accumulating, 4, callback=False), plain)
    with pytest.raises(ValueError, match=r"opt\.record\(closure\)") if needs_closure(method) else nullcontext():
        assert_same_steps(fit_manually(Run(method), method, partial(accumulating, record=False), 4), plain)


@with_and_without_replays
@pytest.mark.parametrize(("loop", "callback"), [(with_a_closure, False), (with_a_closure, True), (with_a_loss, True)])
def test_manual_optimization_takes_a_closure(method, loop, callback):
    run = fit_manually(Run(method), method, loop, callback=callback)
    assert_same_steps(run, Run(method, exact=False).train(range(3)))


def test_manual_optimization_without_the_callback_trains_or_names_it():
    assert_same_steps(fit_manually(Run("soap"), "soap", bare, callback=False), Run("soap").train(range(3)))
    with pytest.raises(ValueError, match="add the callback"):
        fit_manually(Run("kfac"), "kfac", bare, callback=False)


def test_manual_optimization_drops_no_gradient_and_skips_no_step():
    def closure_after_a_pass(module, opt, x, y, index):
        module.manual_backward(F.cross_entropy(module.net(x), y))
        opt.step(lambda: module.manual_backward(F.cross_entropy(module.net(x), y)))

    with pytest.raises(ValueError, match="would drop the gradients"):
        fit_manually(Run("soap"), "soap", closure_after_a_pass)
    with pytest.raises(ValueError, match="neither a loss nor a gradient"):
        fit_manually(Run("kfac"), "kfac", lambda module, opt, *batch: opt.step())


def players():
    return nn.ModuleList(nn.Sequential(nn.Linear(4, 3), nn.Tanh(), nn.Linear(3, width)) for width in (4, 1))


def judged(critic, x, label):
    return F.binary_cross_entropy_with_logits(verdict := critic(x), torch.full_like(verdict, label))


@pytest.mark.parametrize("toggle", [False, True])
@pytest.mark.parametrize("methods", [("kfac", "kfac"), ("ekfac", "adam"), ("soap", "kfac"), ("kfac", "kbfgs")])
def test_a_gan_takes_the_steps_of_a_plain_loop(methods, toggle):
    def optimizers(net):
        pairs = zip(methods, net, strict=True)
        return [torch.optim.Adam(each.parameters()) if name == "adam" else build(name, each) for name, each in pairs]

    def critic_loss(critic, x, fake):
        return judged(critic, x + 1, 1.0) + judged(critic, fake.detach(), 0.0)

    @contextmanager
    def toggled(module, opt):
        if toggle:
            module.toggle_optimizer(opt)
        yield
        if toggle:
            module.untoggle_optimizer(opt)

    def loop(module, opts, x, y, index):
        generator, critic = module.net
        fake = generator(x)  # before the critic's steps, and differentiated after them
        for _ in range(2):
            with toggled(module, opts[1]):
                closure = partial(critic_loss, critic, x, generator(x))
                if methods[1] == "kbfgs":
                    opts[1].step(closure)
                    continue
                opts[1].zero_grad()
                module.manual_backward(closure())
                opts[1].step()
        with toggled(module, opts[0]):
            opts[0].zero_grad()
            module.manual_backward(judged(critic, fake, 1.0))
            opts[0].step()

    net, plain, data = seeded(players), seeded(players), Run("kfac")
    trainer().fit(Manual(net, optimizers, loop), iter_of(data, range(3)))
    assert_nothing_active()
    first, second = optimizers(plain)
    for x, _ in map(data.batch, range(3)):
        for _ in range(2):
            closure = partial(critic_loss, plain[1], x, plain[0](x))
            second.zero_grad()
            if methods[1] == "adam":
                closure().backward()
            second.step(None if methods[1] == "adam" else closure)
        first.step(lambda x=x: judged(plain[1], plain[0](x), 1.0))
    torch.testing.assert_close(weights(net), weights(plain), rtol=0, atol=1e-10)


def test_the_example_learns(capsys):
    runpy.run_path(str(EXAMPLES / "lightning_trainer.py"), run_name="__main__")
    assert accuracy_in(capsys.readouterr().out) > 0.8


def test_total_steps_may_come_from_the_trainer():
    class Scheduled(Module):
        def configure_optimizers(self):
            return build("kfac", self, exact=False, total_steps=self.trainer.estimated_stepping_batches)

    run = Run("kfac")
    trainer().fit(Scheduled(run, "kfac"), iter_of(run, range(10)))
    assert_same_steps(run, Run("kfac", exact=False, total_steps=10).train(range(10)))
