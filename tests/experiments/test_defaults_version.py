"""Runs that began with other defaults are never taken for today's without a word."""

import json
import shutil
from pathlib import Path

import pytest

import kfac_analysis as ka
import kfac_family as kf
from experiments import stored
from experiments.samples import PROBLEM, command, files, one_run, run, stored_runs
from kfac_analysis.training import plots

EXPERIMENT = {"problems": [PROBLEM], "steps": 2, "seeds": 2, "methods": {"adam": {}, "kfac": {}}}
NOTICE = "version 1 of the methods' defaults, not version 2"


def variant(model, seed):
    return kf.KFAC(model, seed=seed)


@pytest.fixture(autouse=True)
def defaults(monkeypatch):
    monkeypatch.setattr(plots, "plot_losses", lambda *arguments: None)
    monkeypatch.setattr(kf, "DEFAULTS_VERSION", 1)
    return lambda version: monkeypatch.setattr(kf, "DEFAULTS_VERSION", version)


def recorded(folder, method="kfac"):
    paths = Path(folder).glob(f"trials/*-{method}-*/settings.json")
    return [json.loads(path.read_text())["defaults"] for path in paths]


def train(method="kfac"):
    return ka.train(PROBLEM, method, steps=2, out="a", progress=False)


@pytest.mark.parametrize(
    ("method", "ours"),
    [
        ("kfac", True),
        ("kfac-paper", True),
        ("kfac_family:SOAP", True),
        ("experiments.test_defaults_version:variant", True),
        ("adam", False),
        ("torch.optim:Adam", False),
        ("experiments.samples:adamw", False),
        ("experiments.samples:Secretive", False),
    ],
)
def test_only_the_librarys_trials_are_set_aside_and_repeated(method, ours, defaults, steps_taken, capsys):
    run(experiment := one_run(method, steps=2))
    assert recorded("out", "*") == [1 if ours else None]
    before = files("out/trials")
    defaults(2)
    assert ("Runs of it began with other defaults" in ka.report_experiment("out").heading) == ours
    for _ in range(2):
        assert run(experiment).remaining == 0
    assert steps_taken == [0, 1] * (1 + ours)
    assert capsys.readouterr().err.count(NOTICE) == ours
    assert recorded("out", "*") == [2 if ours else None]
    assert set(before.values()) <= set(files("out").values())
    assert "defaults" not in ka.report_experiment("out").heading


def test_trials_of_newer_defaults_are_not_reused_either(defaults):
    defaults(2)
    run(EXPERIMENT)
    defaults(1)
    run(EXPERIMENT)
    assert recorded("out") == [1, 1]


def test_a_format_1_experiment_is_reported_whole_and_counts_as_version_1(defaults, capsys):
    shutil.copytree(stored.FOLDERS / "version-1", "out")
    before = ka.report_experiment("out")
    defaults(2)
    report = ka.report_experiment("out")
    assert report.heading.startswith(f"{before.heading} Runs of composed began with other defaults")
    for table in ("summary", "trials", "curves", "memory"):
        assert report[table].rows == before[table].rows
    run(stored.EXPERIMENT)
    assert capsys.readouterr().err.count(NOTICE) == 1
    assert recorded("out", "second-order") == [2]
    assert ka.report_experiment("out")["memory"].column("method") == ["adam", "composed"]


@pytest.mark.parametrize(("method", "ours"), [("kfac", True), ("adam", False)])
def test_an_ended_run_is_returned_with_a_notice(method, ours, defaults, capsys):
    first = train(method)
    before = files("a")
    defaults(2)
    assert train(method) == first
    assert (f"{NOTICE}. This is its stored result" in capsys.readouterr().err) == ours
    assert files("a") == before


def test_a_run_that_starts_again_has_todays_defaults(defaults, capsys):
    train()
    for name in ("result.json", "checkpoint.pt"):
        Path("a", name).unlink()
    defaults(2)
    train()
    assert json.loads(Path("a/settings.json").read_text())["defaults"] == 2
    assert NOTICE not in capsys.readouterr().err


@pytest.mark.parametrize("today", [2, 3])
@pytest.mark.parametrize("line", ["old new --out all", "new old --out all", "new --out old", "old --out new"])
def test_merging_does_not_mix_versions(line, today, defaults):
    run(EXPERIMENT, "old")
    defaults(2)
    run(EXPERIMENT, "new", shard="2/2")
    defaults(today)
    before, out = files("old/trials"), line.split()[-1]
    assert command(f"merge {line}").stderr.count(NOTICE) == 2
    assert recorded(out) == [2]
    assert sorted(result.method for result in stored_runs(out).values()) == ["adam", "adam", "kfac"]
    assert set(before.values()) <= set(files("old").values())


def test_shards_that_are_all_old_merge_whole(defaults):
    for index in (1, 2):
        run(EXPERIMENT, f"part-{index}", shard=f"{index}/2")
    defaults(2)
    heading = ka.report_experiment(ka.merge_experiments("all", "part-1", "part-2")).heading
    assert heading.startswith("4 of 4 runs have ended; 0 diverged. Runs of kfac began with other defaults")
