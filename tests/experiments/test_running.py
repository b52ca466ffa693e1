"""Tuning, interruptions, shards and failures."""

import shutil
import threading
from itertools import count
from pathlib import Path

import numpy as np
import pytest
import torch

import kfac_analysis as ka
import kfac_family as kf
from cli import samples as problems
from experiments import samples, stored
from experiments.samples import TUNED, command, files, one_run, run, stored_runs
from kfac_analysis.experiments.folder import ExperimentFolder
from kfac_analysis.experiments.search import points
from kfac_analysis.training import run as runs
from kfac_analysis.training.description import read_description


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    return stored_runs(run(TUNED, tmp_path_factory.mktemp("whole")).folder)


@pytest.mark.parametrize("method", ["adam", "kfac"])
def test_the_seeds_run_at_the_best_trial_which_had_a_seed_of_its_own(whole, method):
    trials = [result for result in whole.values() if result.method == method and result.seed == 2]
    best = min(trials, key=lambda trial: trial.metrics[-1]["train_loss"])
    finals = {(r.seed, r.lr, r.damping) for r in whole.values() if r.method == method and r.seed != 2}
    assert len(trials) == 3
    assert finals == {(0, best.lr, best.damping), (1, best.lr, best.damping)}


def test_the_held_out_loss_can_choose_instead():
    experiment = one_run("adam", tuning={"trials": 3, "select": "Held-Out-Loss", "steps": 2}, seeds=0)
    run(experiment)
    worst = max(stored_runs("out").items(), key=lambda entry: entry[1].metrics[-1]["train_loss"])
    result = Path("out/trials", worst[0], "result.json")
    result.write_text(result.read_text().replace(str(worst[1].metrics[-1]["held_out_loss"]), "0.0"))
    assert ka.report_experiment("out")["trials"].row(outcome="best")["lr"] == worst[1].lr


def test_the_points_fill_the_range_evenly_and_more_trials_keep_the_earlier_ones():
    space = {"lr": [1e-8, 1.0], "options.n": {"choices": ["a", "b", "c"]}}
    assert sorted(int(np.floor(np.log10(point["lr"]))) for point in points(space, 8)) == list(range(-8, 0))
    assert sorted(point["options.n"] for point in points(space, 6)) == list("aabbcc")
    assert points(space, 8)[:5] == points(space, 5)


@pytest.mark.parametrize("method", ["kbfgs", "torch.optim:Adam", "experiments.samples:Secretive"])
def test_an_experiment_interrupted_again_and_again_equals_an_unbroken_one(monkeypatch, method):
    experiment = one_run(method, problems=["experiments.samples:watched_problem"], steps=4, tuning={"trials": 2})
    run(experiment, "whole")
    monkeypatch.setattr(runs, "CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr(runs, "CHECKPOINT_COST_RATIO", 0)
    for patience in range(3, 50):
        calls = count()

        def interrupt(calls=calls, patience=patience):
            if torch.is_grad_enabled() and next(calls) == patience:
                raise KeyboardInterrupt

        monkeypatch.setattr(samples, "before_each_loss", interrupt)
        try:
            run(experiment)
            break
        except KeyboardInterrupt:
            continue
    assert patience > 5
    assert stored_runs("out") == stored_runs("whole")


def test_ctrl_c_says_how_to_go_on(monkeypatch):
    def interrupt():
        raise KeyboardInterrupt

    monkeypatch.setattr(samples, "before_each_loss", interrupt)
    Path("a.toml").write_text('steps = 1\nmethods = ["adam"]\nproblems = ["experiments.samples:watched_problem"]')
    outcome = command("run a.toml")
    assert (outcome.exit_code, outcome.stderr) == (130, "Interrupted. The same command continues the experiment.\n")


def test_shards_in_several_folders_merge_into_the_whole(whole):
    for _ in ("trials", "seeds"):
        for index in (1, 2):
            assert run(TUNED, f"part{index}", shard=f"{index}/2").remaining
        assert len(stored_runs("part1").keys() ^ stored_runs("part2").keys()) in (6, 4)
        before = files("part2")
        assert command("merge part2 --out part1").exit_code == 0
        assert files("part2") == before
        ka.merge_experiments("part2", "part1")
    assert stored_runs("part1") == stored_runs("part2") == whole


def test_a_shard_waits_for_the_trials_that_another_is_running_in_its_folder(monkeypatch, whole):
    run(TUNED, "elsewhere", shard="2/2")
    folder, started, awaited = ExperimentFolder.open("elsewhere"), threading.Event(), threading.Event()
    folder.path = Path("out")
    folder.create()

    def other_shard():
        with folder.tuning():
            started.set()
            awaited.wait(30)
            shutil.copytree("elsewhere/trials", "out/trials", dirs_exist_ok=True)

    wait = ExperimentFolder.wait_for_tuning
    monkeypatch.setattr(ExperimentFolder, "wait_for_tuning", lambda self: (awaited.set(), wait(self)))
    (thread := threading.Thread(target=other_shard)).start()
    started.wait(30)
    assert run(TUNED, shard="1/2").remaining == 2
    thread.join()
    Path("out/.tuning-killed.lock").touch()
    assert run(TUNED, shard="2/2").remaining == 0
    assert stored_runs("out") == whole


def test_different_experiments_are_not_merged():
    run(one_run("adam", steps=1), "a")
    run(one_run("adam", steps=2), "b")
    with pytest.raises(ka.InputError, match="different experiments"):
        ka.merge_experiments("both", "a", "b")
    assert not Path("both").exists()


def test_results_on_other_data_are_refused_and_kept(monkeypatch):
    run(one_run("adam"))
    before, other = files("out"), problems.small_problem(data_seed=1)
    monkeypatch.setattr(problems, "small_problem", lambda: other)
    with pytest.raises(ka.InputError, match="holds another run: data"):
        run(one_run("adam", seeds=[0, 3]))
    assert files("out") == before


def test_diverged_trials_are_recorded_and_the_rest_goes_on():
    methods = {"sgd": {"search": {"lr": [1e20, 1e30]}}, "adam": {}}
    outcome = run(TUNED | {"methods": methods, "seeds": 1})
    assert (outcome.total, outcome.remaining, outcome.diverged) == (7, 0, 3)
    summary = ka.report_experiment("out")["summary"]
    assert (summary.row(method="sgd")["tuned"], summary.row(method="adam")["runs"]) == ("every trial diverged", 1)


def test_an_exception_in_a_step_ends_that_trial_alone_and_is_tried_again(monkeypatch):
    experiment = one_run("experiments.samples:Touchy", tuning={"trials": 2}, search={"lr": {"choices": [0.01, 0.1]}})
    outcome = run(experiment)
    assert (outcome.remaining, outcome.diverged) == (0, 1)
    assert "KeyError: 'too [/fast]'" in ka.report_experiment("out")["divergences"].row(run="lr 0.1")["reason"]
    monkeypatch.setattr(samples.Touchy, "highest_rate", 1)
    assert run(experiment).diverged == 0


def test_an_optimizer_whose_memory_cannot_be_measured_still_runs(capsys):
    outcome = ka.run_experiment(one_run("experiments.samples:Shy", seeds=2), "out")
    assert (outcome.remaining, outcome.diverged) == (0, 0)
    assert "memory could not be measured (NotImplementedError('being watched'))" in capsys.readouterr().err


@pytest.mark.parametrize("folder", sorted(stored.FOLDERS.glob("version-?")), ids=lambda folder: folder.name)
def test_a_stored_experiment_opens_and_has_nothing_left_to_run(folder, monkeypatch):
    (composed,) = folder.glob("trials/*second-order*/settings.json")
    monkeypatch.setattr(kf, "DEFAULTS_VERSION", read_description(composed).defaults)
    shutil.copytree(folder, "out")
    report, ended = ka.report_experiment("out"), stored_runs(folder)
    (adam,) = (result for result in ended.values() if (result.method, result.seed) == ("adam", 7))
    assert report.heading == "5 of 5 runs have ended; 1 diverged."
    assert report["summary"].row(method="adam")["train_loss"] == adam.metrics[-1]["train_loss"]
    assert report["memory"].column("method") == ["adam", "composed"]
    before = files("out/trials")
    assert run(stored.EXPERIMENT).remaining == 0
    assert files("out/trials") == before
