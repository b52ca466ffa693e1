"""A method's own weight decay, the objective's L2 term, and which rows may be compared."""

import shutil
from pathlib import Path

import pytest
import torch

import kfac_analysis as ka
import kfac_family as kf
from experiments import stored
from experiments.samples import PROBLEM, by_hand, command, files, one_run, run, stored_runs
from kfac_analysis.training import plots

ADAMW = "torch.optim:AdamW"


@pytest.fixture(autouse=True)
def _without_plots(monkeypatch):
    monkeypatch.setattr(plots, "plot_losses", lambda *arguments: None)


def with_l2_in_the_loss(kind, **keywords):
    return by_hand(lambda model: kind(model.parameters(), 0.05, **keywords), l2_in_loss=True)


def last_losses(metrics):
    return [metrics[-1]["train_loss"], metrics[-1]["held_out_loss"]]


def trained(method, **keywords):
    result = ka.train(PROBLEM, method, steps=10, seed=3, lr=0.05, dtype="float64", progress=False, **keywords)
    return last_losses(result.metrics)


@pytest.mark.parametrize(
    "keys",
    [
        {"methods": {"it": {"method": ADAMW, "weight_decay": 0.3}}},
        {"methods": {"it": {"method": ADAMW, "options": {"Weight-Decay": 0.3}}}},
        {"options": {"weight_decay": 0.3}},
        {"options": {"weight_decay": 0.9}, "problems": {PROBLEM: {"methods": {"it": {"weight_decay": 0.3}}}}},
        {"tuning": {"trials": 1}, "search": {"weight_decay": {"choices": [0.3]}}},
        {"tuning": {"trials": 1}, "search": {"options": {"weight_decay": {"choices": [0.3]}}}},
    ],
)
def test_adamw_gets_its_decay_from_any_place_and_keeps_the_l2_term(keys):
    run(one_run(ADAMW, lr=0.05, dtype="float64") | keys)
    (seed,) = (result for result in stored_runs("out").values() if result.seed == 3)
    assert last_losses(seed.metrics) == with_l2_in_the_loss(torch.optim.AdamW, weight_decay=0.3)


def test_the_commands_weight_decay_is_the_objectives():
    assert command(f"train {PROBLEM} --steps 1 --weight-decay 0.3 --out trials/a").exit_code == 0
    assert (stored_runs(".")["a"].l2, stored_runs(".")["a"].weight_decay) == (0.3, None)


def test_the_command_gives_adamw_its_decay():
    given = "--option weight-decay=0.3"
    line = f"train {PROBLEM} --method {ADAMW} --steps 10 --seed 3 --lr 0.05 --dtype float64 {given} --out trials/a"
    assert command(line).exit_code == 0
    assert last_losses(stored_runs(".")["a"].metrics) == with_l2_in_the_loss(torch.optim.AdamW, weight_decay=0.3)


@pytest.mark.parametrize(
    ("method", "keys", "kind", "decay"),
    [
        (ADAMW, {}, torch.optim.AdamW, 0.01),  # its default
        ("torch.optim:Adam", {"weight_decay": 0.3}, torch.optim.Adam, 0.3),
        ("adam", {"weight_decay": 0.3}, torch.optim.Adam, 0.3),
        ("adam", {"weight_decay": 0}, torch.optim.Adam, 0),
        ("adam", {"weight_decay": 0.3, "decoupled_weight_decay": True}, torch.optim.AdamW, 0.3),
        ("adam", {"decoupled_weight_decay": True}, torch.optim.Adam, 0),
        ("experiments.samples:adamw", {"weight_decay": 0.3}, torch.optim.AdamW, 0.3),
        ("experiments.samples:adamw", {}, torch.optim.Adam, 0),
    ],
)
def test_the_l2_term_is_applied_once_and_never_decoupled(method, keys, kind, decay):
    assert trained(method, options=keys) == with_l2_in_the_loss(kind, weight_decay=decay)


@pytest.mark.parametrize("method", ["kfac", "soap"])
@pytest.mark.parametrize(("decoupled", "decay"), [(True, 0.3), (True, 0.0), (False, 0.3)])
def test_the_librarys_methods_have_both_kinds_at_once(method, decoupled, decay):
    def build(model):
        optimizer = kf.METHODS[method](model, lr=0.05, seed=3, weight_decay=0.01 + (0 if decoupled else decay))
        if decoupled:
            optimizer.register_step_post_hook(lambda *_: [p.data.mul_(1 - 0.05 * decay) for p in model.parameters()])
        return optimizer

    assert trained(method, options={"weight_decay": decay, "decoupled_weight_decay": decoupled}) == by_hand(build)


@pytest.mark.parametrize("total_steps", [None, 10])
def test_decoupled_decay_beside_a_vanishing_l2_term_is_the_optimizers_own(total_steps):
    keys = {"options": {"weight_decay": 0.3, "decoupled_weight_decay": True, "total_steps": total_steps}}
    assert trained("kfac", l2=1e-30, **keys) == pytest.approx(trained("kfac", l2=0, **keys), rel=1e-10)


def test_a_study_keeps_the_l2_term_from_a_functions_decoupled_decay():
    problem = ka.PROBLEMS["small-cnn"](None)
    problem = ka.Problem(problem.model, problem.loss, problem.train[:16], problem.held_out, 8, weight_decay=0.1)
    methods = {"adam": "adam", "own": lambda model, seed, **settings: torch.optim.AdamW(model.parameters(), **settings)}
    curves = ka.study({"it": problem}, methods, optimum=0.0, steps=4, seeds=1)["curves"]
    assert curves.where(method="own").column("gap") == pytest.approx(curves.where(method="adam").column("gap"))


@pytest.mark.parametrize("key", ["weight_decay", "l2"])
def test_outside_a_methods_table_it_is_the_objectives(key):
    run(one_run(ADAMW, **{key: 0.5}))
    assert [(result.l2, result.weight_decay) for result in stored_runs("out").values()] == [(0.5, None)]


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"weight_decay": 0.1, "l2": 0.1}, "l2 is given twice"),
        ({"methods": {"adam": {"weight_decay": 0.1, "options": {"weight_decay": 0.2}}}}, "weight_decay is given twice"),
        ({"methods": {"experiments.samples:Secretive": {"weight_decay": 0.1}}}, "no weight_decay of its own.*give l2"),
        ({"methods": {"adam": {"options": {"weight_decay": -1}}}}, "options.weight_decay: weight_decay must be"),
    ],
)
def test_mistakes_are_named(keys, cause):
    with pytest.raises(ka.InputError, match=cause):
        run(one_run("adam") | keys)


@pytest.mark.parametrize("target", [{}, {"target": 0.45}, {"target": "plain"}])
@pytest.mark.parametrize(
    ("other", "words"),
    [({"l2": 0}, "l2 = 0"), ({"examples": 16}, "examples = 16"), ({"evaluate_on": 9}, "evaluate_on = 9")],
)
def test_rows_with_different_objectives_share_no_target_and_no_panel(other, words, target):
    alike = {"method": ADAMW, "weight_decay": 0.5, "l2": 0.01, "examples": 43, "evaluate_on": 99}
    methods = {"other": {"method": "adam", **other}, "plain": {"method": "adam"}, "alike": alike}
    run({"steps": 3, "seeds": 1, "problems": {"small": {"problem": PROBLEM, **target}}, "methods": methods})
    report = ka.report_experiment("out")
    final = {row["method"]: row["train_loss"] for row in report["summary"].rows}
    shared = {None: max(final["plain"], final["alike"]), 0.45: 0.45, "plain": final["plain"]}[target.get("target")]
    assert report["time-to-target"].column("target") == [final["other"], shared, shared]
    assert report["summary"].row(method="other")["objective"] == words
    for name, count in (("loss-steps", 4), ("time-to-target", 2)):
        titles = [panel.get_title() for panel in report.figure(name).axes]
        assert (len(titles), titles[0]) == (count, f"small ({words})")


def test_a_format_1_experiment_is_reported_as_it_ran_and_what_has_changed_runs_again(capsys):
    shutil.copytree(stored.FOLDERS / "version-1-decay", "out")
    before, report = stored_runs("out"), ka.report_experiment("out")
    assert report["summary"].row(method="AdamW")["train_loss"] == report["summary"].row(method="Adam")["train_loss"]
    assert "Runs of AdamW, Adam are in format 1" in report.heading
    assert report["time-to-target"].row(method="light")["objective"] == "l2 = 0"
    assert report["time-to-target"].column("target").count(0.5) == 2

    run(stored.DECAY)
    assert capsys.readouterr().err.count("had another meaning") == 1
    summary = ka.report_experiment("out")["summary"]
    assert summary.row(method="AdamW")["train_loss"] != summary.row(method="Adam")["train_loss"]
    assert "objective" not in summary.columns
    assert set(files(stored.FOLDERS / "version-1-decay/trials").values()) <= set(files("out").values())
    assert sum(stored_runs("out")[name] == result for name, result in before.items()) == 2


def test_a_format_1_run_of_adamw_opens_as_one_without_decay():
    (folder,) = stored.FOLDERS.glob("version-1-decay/trials/*AdamW*")
    shutil.copytree(folder, "a")
    keys = {"steps": 4, "seed": 7, "out": "a", "progress": False}
    with pytest.raises(ka.InputError, match="weight decay had another meaning"):
        ka.train(PROBLEM, ADAMW, **keys)
    assert ka.train(PROBLEM, ADAMW, options={"weight_decay": 0}, **keys).column("step") == [0, 4]
    assert Path("a/result.json").read_bytes() == (folder / "result.json").read_bytes()
