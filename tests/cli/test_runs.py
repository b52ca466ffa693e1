import json
import re
from dataclasses import replace
from itertools import count
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import kfac_family as kf
from cli.samples import contents, metrics_without_times, small_problem
from kfac_analysis import METHODS, InputError
from kfac_analysis.atomic import replacing
from kfac_analysis.training import methods, plots, trainer
from kfac_analysis.training import run as runs
from kfac_analysis.training.run import run
from kfac_analysis.training.settings import Settings

ADAM = Settings("small", "adam", epochs=2)
OUT = Path("out")


@pytest.fixture(autouse=True)
def _without_plots(monkeypatch):
    """Drawing takes longer than these runs do. The tests of the commands cover it."""
    monkeypatch.setattr(plots, "plot_losses", lambda *arguments: None)


def interrupt_after(steps, monkeypatch, problem, settings, out):
    real_step = trainer.Trainer.step

    def step(self):
        real_step(self)
        if self.steps > steps:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(runs, "CHECKPOINT_SECONDS", 0)
        patch.setattr(runs, "CHECKPOINT_COST_RATIO", 0)
        patch.setattr(trainer.Trainer, "step", step)
        with pytest.raises(KeyboardInterrupt):
            run(problem, settings, out)


@pytest.mark.parametrize(
    ("method", "optimizer", "keywords"),
    [
        ("sgd", torch.optim.SGD, {"momentum": 0.9}),
        ("adam", torch.optim.Adam, {}),
        ("rmsprop", torch.optim.RMSprop, {}),
    ],
)
def test_a_run_equals_a_loop_written_by_hand(method, optimizer, keywords):
    problem = small_problem()
    result = run(problem, Settings("small", method, epochs=2, lr=0.02, seed=3, dtype="float64"), OUT)

    x, y = problem.train.inputs.double(), problem.train.targets.double()
    torch.manual_seed(3)
    model = problem.model().double()
    optimizer = optimizer(model.parameters(), lr=0.02, weight_decay=0.01, **keywords)
    for epoch in range(2):
        for rows in np.random.default_rng([3, epoch]).permutation(43)[:40].reshape(5, 8):
            optimizer.zero_grad()
            F.mse_loss(model(x[rows]), y[rows]).backward()
            optimizer.step()
    model.eval()
    objective = F.mse_loss(model(x), y) + 0.005 * sum(p.square().sum() for p in model.parameters())
    held_out = F.mse_loss(model(problem.held_out.inputs.double()), problem.held_out.targets.double())
    assert result.column("step") == [0, 5, 10]
    assert result.metrics[-1]["train_loss"] == pytest.approx(objective.item(), rel=1e-10)
    assert result.metrics[-1]["held_out_loss"] == pytest.approx(held_out.item(), rel=1e-10)


@pytest.mark.parametrize("method", sorted(METHODS))
def test_an_interrupted_run_ends_like_an_unbroken_one(monkeypatch, method):
    problem = small_problem()
    settings = Settings("small", method, steps=12)
    run(problem, settings, Path("whole"))
    for steps in (0, 3, 5):
        interrupt_after(steps, monkeypatch, problem, settings, OUT)
    assert torch.load(OUT / "checkpoint.pt", weights_only=True)["clocks"][0] == 5
    run(problem, settings, OUT)
    assert metrics_without_times(OUT) == metrics_without_times(Path("whole"))
    assert metrics_without_times(OUT)[-1]["step"] == "12"


def test_seconds_count_steps_alone_and_survive_a_restart(monkeypatch):
    now = [0.0]

    def loss(outputs, targets):
        now[0] += 1 if torch.is_grad_enabled() else 100
        return F.mse_loss(outputs, targets)

    monkeypatch.setattr(trainer.time, "perf_counter", lambda: now[0])
    settings = Settings("small", "adam", seconds=6.5)
    interrupt_after(3, monkeypatch, small_problem(loss), settings, OUT)
    assert run(small_problem(loss), settings, OUT).column("seconds") == [0, 5, 7]


@pytest.mark.parametrize(("method", "passes"), [("kbfgs-paper", [6]), ("kbfgs", [])])
def test_only_published_methods_get_a_warm_start(monkeypatch, method, passes):
    seen = []
    monkeypatch.setattr(kf.SecondOrder, "warm_start", lambda self, closures: seen.append(len(closures)))
    run(small_problem(), Settings("small", method, steps=3), OUT)
    assert seen == passes


def test_published_newton_cg_steps_once_an_epoch_on_all_data_with_fresh_subsets(monkeypatch):
    batches, steps = [], []

    def loss(outputs, targets):
        batches.append(targets)
        return F.mse_loss(outputs, targets)

    def targets_of(closures):
        batches.clear()
        for closure in closures:
            closure()
        return torch.cat(batches)

    def spy(model, **settings):
        optimizer = kf.NewtonCG.paper(model, **settings)
        optimizer.step = lambda chunks, curvature: steps.append((targets_of(chunks), targets_of(curvature)))
        return optimizer

    monkeypatch.setattr(methods, "METHODS", {"newton-cg-paper": spy})
    problem = small_problem(loss)
    run(problem, Settings("small", "newton-cg-paper", epochs=2), OUT)
    assert [torch.equal(whole, problem.train.targets) for whole, _ in steps] == [True, True]
    assert [len(subset) for _, subset in steps] == [3, 3]
    assert not torch.equal(steps[0][1], steps[1][1])


def test_a_run_leaves_the_callers_random_stream_alone():
    before = torch.get_rng_state()
    run(small_problem(), ADAM, OUT)
    assert torch.equal(torch.get_rng_state(), before)


def test_an_ended_run_is_returned_untouched():
    first = run(small_problem(), ADAM)
    before = contents(first.folder)
    assert run(small_problem(), replace(ADAM, batch_size=8)) == first
    assert contents(first.folder) == before
    assert run(small_problem(), replace(ADAM, seed=1)).folder != first.folder


@pytest.mark.parametrize(
    ("problem", "settings", "difference"),
    [
        (small_problem(), replace(ADAM, lr=0.5), "lr is None there and 0.5 here"),
        (small_problem(data_seed=1), ADAM, "data"),
    ],
)
def test_another_runs_folder_is_refused(problem, settings, difference):
    run(small_problem(), ADAM, OUT)
    before = contents(OUT)
    with pytest.raises(InputError, match=f"holds another run: {difference}"):
        run(problem, settings, OUT)
    assert contents(OUT) == before


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("metrics.csv", "mine", "holds no run"),
        (".hidden", "", "holds no run"),
        ("settings.json", '{"editor": 1}', "not written by kfac-family"),
        ("settings.json", "{", "not valid JSON"),
        ("settings.json", '{"kfac_family_format": 3}', "has format 3"),
    ],
)
def test_a_folder_with_other_content_is_refused(name, text, cause):
    OUT.mkdir()
    (OUT / name).write_text(text)
    with pytest.raises(InputError, match=cause):
        run(small_problem(), ADAM, OUT)
    assert contents(OUT) == {name: text.encode()}


class Stranger:
    pass


@pytest.mark.parametrize("damage", ["cut", "pickled"])
def test_a_bad_checkpoint_is_named_and_kept(monkeypatch, damage):
    interrupt_after(3, monkeypatch, small_problem(), ADAM, OUT)
    path = OUT / "checkpoint.pt"
    if damage == "cut":
        path.write_bytes(path.read_bytes()[:500])
    else:
        torch.save(torch.load(path) | {"extra": Stranger()}, path)
    before = contents(OUT)
    with pytest.raises(InputError, match=r"checkpoint\.pt is damaged.*Delete it"):
        run(small_problem(), ADAM, OUT)
    assert contents(OUT) == before


def test_a_checkpoint_of_a_model_that_has_changed_is_named(monkeypatch):
    interrupt_after(3, monkeypatch, small_problem(), ADAM, OUT)
    with pytest.raises(InputError, match=r"checkpoint\.pt no longer fits"):
        run(replace(small_problem(), model=lambda: torch.nn.Linear(4, 2)), ADAM, OUT)


def test_a_failed_write_keeps_the_old_file(tmp_path):
    def write_half():
        with replacing(tmp_path / "file") as partial:
            partial.write_text("ne")
            raise OSError("disk full")

    (tmp_path / "file").write_text("old")
    with pytest.raises(OSError, match="disk full"):
        write_half()
    assert contents(tmp_path) == {"file": b"old"}


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        (Settings("small", "sgd", lr=1e12), "the loss of a batch is (nan|inf)"),
        (Settings("small", "sgd", lr=1e30, steps=1), "the training loss is (nan|inf)"),
        (Settings("small", "adam", lr=100, steps=3), "rose from"),
    ],
)
def test_divergence_is_reported_and_stored(settings, cause):
    result = run(small_problem(), settings, OUT)
    assert re.search(cause, result.divergence)
    assert json.loads((OUT / "result.json").read_text(), parse_constant=pytest.fail)["status"] == "diverged"
    assert repr(run(small_problem(), settings, OUT)) == repr(result)


def test_a_numerical_failure_is_a_divergence():
    calls = count()

    def loss(outputs, targets):
        return F.mse_loss(outputs, targets) * (torch.nan if torch.is_grad_enabled() and next(calls) > 2 else 1)

    with pytest.warns(RuntimeWarning, match="skipped"):
        result = run(small_problem(loss), Settings("small", "kfac", steps=500), OUT)
    assert "steps in a row were skipped" in result.divergence
