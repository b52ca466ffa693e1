"""A run and an experiment that were interrupted under release 0.1.0 go on from where they stopped."""

import json
import shutil
from pathlib import Path

import pytest

import kfac_analysis as ka
import kfac_family as kf
from experiments import halfway
from experiments.halfway import ENDED, EXPERIMENT, STEPS, STOPPED_AT
from experiments.samples import files, run, stored_runs
from kfac_analysis.training import plots

UNBROKEN = json.loads((halfway.FOLDER / "unbroken.json").read_text())
(HALF_DONE,) = (path.parent.name for path in halfway.FOLDER.glob("experiment/trials/*/checkpoint.pt"))


@pytest.fixture(autouse=True)
def _as_the_release_left_them(monkeypatch, tmp_path):
    shutil.copytree(halfway.FOLDER, tmp_path, dirs_exist_ok=True)
    monkeypatch.setattr(plots, "plot_losses", lambda *arguments: None)
    monkeypatch.setattr(kf, "DEFAULTS_VERSION", 1)


@pytest.mark.parametrize("defaults", [1, 2])
def test_the_run_goes_on_from_its_checkpoint(defaults, steps_taken, monkeypatch, capsys):
    monkeypatch.setattr(kf, "DEFAULTS_VERSION", defaults)
    before = Path("run/metrics.csv").read_text()
    result = halfway.train("run")
    assert steps_taken == list(range(STOPPED_AT, STEPS))
    assert Path("run/metrics.csv").read_text().startswith(before)
    assert result.metrics[-1]["train_loss"] == pytest.approx(UNBROKEN["run"], rel=1e-7)
    notice = "version 1 of the methods' defaults, not version 2. It goes on from its checkpoint"
    assert (notice in capsys.readouterr().err) == (defaults == 2)


def test_the_experiment_is_reported_as_far_as_it_ran():
    before, report = files("experiment"), ka.report_experiment("experiment")
    assert report.heading.startswith(f"{ENDED} of 8 runs have ended; 0 diverged.")
    assert report["trials"].column("method") == ["adam", "adam", "adam", "kfac"]
    assert files("experiment") == before


def test_the_experiment_keeps_its_ended_trials_and_resumes_the_half_done_one(steps_taken):
    ended = stored_runs("experiment")
    outcome = run(EXPERIMENT, "experiment")
    assert (outcome.remaining, outcome.diverged, outcome.damage) == (0, 0, ())
    assert steps_taken == [*range(STOPPED_AT, STEPS), *list(range(STEPS)) * 3]
    assert not Path("experiment/set-aside").exists()
    now = stored_runs("experiment")
    assert {name: now[name] for name in ended} == ended
    assert now[HALF_DONE].metrics[-1]["train_loss"] == pytest.approx(UNBROKEN["experiment"][HALF_DONE], rel=1e-7)
    assert ka.report_experiment("experiment")["summary"].column("runs") == [1, 1]


def test_with_new_defaults_the_experiment_repeats_only_the_librarys_trials(steps_taken, monkeypatch, capsys):
    monkeypatch.setattr(kf, "DEFAULTS_VERSION", 2)
    before = files("experiment/trials")
    assert run(EXPERIMENT, "experiment").remaining == 0
    assert steps_taken == list(range(STEPS)) * 5  # K-FAC's three trials, and a seed of each method
    assert capsys.readouterr().err.count("version 1 of the methods' defaults, not version 2") == 2
    assert Path(f"experiment/set-aside/{HALF_DONE}-1/checkpoint.pt").exists()
    assert set(before.values()) <= set(files("experiment").values())
