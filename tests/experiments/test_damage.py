"""A damaged file costs its trial and no other."""

import json
import shutil
from pathlib import Path

import pytest
import torch

import kfac_analysis as ka
from experiments.samples import PROBLEM, TUNED, command, files, run, stored_runs
from kfac_analysis.training import plots

EXPERIMENT = TUNED | {"methods": {"adam": TUNED["methods"]["adam"]}}


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    return run(EXPERIMENT, tmp_path_factory.mktemp("whole")).folder


def edited(change):
    def damage(path):
        change(content := json.loads(path.read_text()))
        path.write_text(json.dumps(content))

    return damage


ANY_FILE = {
    "cut": lambda path: path.write_bytes(path.read_bytes()[:40]),
    "empty": lambda path: path.write_bytes(b""),
    "binary": lambda path: path.write_bytes(b"\x80\xff\0" * 9),
    "a list": lambda path: path.write_text("[]"),
    "bare": lambda path: path.write_text('{"kfac_family_format": 2}'),
    "a folder": lambda path: (path.unlink(), path.mkdir()),
}
DAMAGE = {
    "result.json": ANY_FILE
    | {
        "no metrics": edited(lambda result: result.pop("metrics")),
        "no rows": edited(lambda result: result.update(metrics=[])),
        "numbers for rows": edited(lambda result: result.update(metrics=[1])),
        "no loss": edited(lambda result: result["metrics"][1].pop("train_loss")),
        "text for a step": edited(lambda result: result["metrics"][0].update(step="one")),
        "finished at nan": edited(lambda result: result["metrics"][-1].update(train_loss="nan")),
        "a number for a reason": edited(lambda result: result.update(divergence=3)),
    },
    "settings.json": ANY_FILE
    | {
        "missing": Path.unlink,
        "no environment": edited(lambda stored: stored.pop("environment")),
        "text for the defaults": edited(lambda stored: stored.update(defaults="1")),
        "no data": edited(lambda stored: stored["settings"].pop("data")),
        "other text for the data": edited(lambda stored: stored["settings"].update(data="x")),
        "no batch size": edited(lambda stored: stored["settings"].update(batch_size=None)),
        "text for a rate": edited(lambda stored: stored["settings"].update(lr="fast")),
        "another rate": edited(lambda stored: stored["settings"].update(lr=7)),
    },
    "memory.json": ANY_FILE | {"text": edited(lambda memory: memory.update(peak="high"))},
    "metrics.csv": ANY_FILE | {"missing": Path.unlink},
}


def trial_of(folder, **settings):
    found = (name for name, result in stored_runs(folder).items() if settings.items() <= vars(result).items())
    return Path(folder, "trials", next(found))


@pytest.mark.parametrize(("name", "kind"), [(name, kind) for name, kinds in DAMAGE.items() for kind in kinds])
def test_it_is_named_costs_one_trial_at_most_and_is_made_again(whole, capsys, name, kind):
    shutil.copytree(whole, "out")
    DAMAGE[name][kind](path := trial_of("out", seed=0) / name)
    before, report = files("out"), ka.report_experiment("out")
    assert str(path) in report.heading
    assert report["summary"].column("runs") == [1 if name in ("result.json", "settings.json") else 2]
    assert files("out") == before

    merged = command("merge out --out merged")
    assert (merged.exit_code, path.parent.name in merged.output) == (0, True)
    assert ka.report_experiment("merged")["summary"].rows == report["summary"].rows

    outcome = run(EXPERIMENT)
    assert (outcome.remaining, outcome.damage) == (0, ())
    assert stored_runs("out") == stored_runs(whole)
    assert set(before.values()) <= set(files("out").values())
    assert kind == "missing" or str(path) in capsys.readouterr().err
    assert ka.report_experiment("out")["memory"].rows == ka.report_experiment(whole)["memory"].rows


@pytest.mark.parametrize("outcome", ["best", ""])
def test_a_damaged_tuning_trial_does_not_hide_the_seeds(whole, outcome):
    shutil.copytree(whole, "out")
    sound = ka.report_experiment(whole)
    (trial_of("out", seed=2, lr=sound["trials"].where(outcome=outcome).rows[0]["lr"]) / "result.json").write_text("{")
    report = ka.report_experiment("out")
    assert report["summary"].rows == sound["summary"].rows
    assert report["trials"].column("outcome").count("best") == (outcome != "best")


@pytest.mark.parametrize("order", ["sound bad --out new", "bad sound --out new", "sound --out bad"])
def test_merging_prefers_a_sound_copy(whole, order):
    shutil.copytree(whole, "sound")
    shutil.copytree(whole, "bad")
    (path := trial_of("bad", seed=0) / "result.json").write_text("{")
    assert str(path) in command(f"merge {order}").stderr
    assert stored_runs(order.split()[-1]) == stored_runs(whole)
    assert b"{" in files("bad").values()


@pytest.mark.parametrize("content", [b"", b"PK\3\4", [1], {}, {"model": 3}, {"model": {}}])
def test_a_trial_with_a_damaged_checkpoint_starts_again(whole, capsys, content):
    shutil.copytree(whole, "out")
    trial = trial_of("out", seed=1)
    started = {"kfac_family_format": 2, "metrics": json.loads((trial / "result.json").read_text())["metrics"]}
    (trial / "result.json").unlink()
    if isinstance(content, bytes):
        (trial / "checkpoint.pt").write_bytes(content)
    else:
        torch.save(started | content if isinstance(content, dict) else content, trial / "checkpoint.pt")
    run(EXPERIMENT)
    assert str(trial / "checkpoint.pt") in capsys.readouterr().err
    assert stored_runs("out") == stored_runs(whole)
    assert len(list(Path("out/set-aside").glob("*/checkpoint.pt"))) == 1


@pytest.mark.parametrize("name", ["result.json", "settings.json"])
def test_train_names_the_file_and_changes_nothing(monkeypatch, name):
    monkeypatch.setattr(plots, "plot_losses", lambda *arguments: None)
    line = f"train {PROBLEM} --method adam --steps 2 --out "
    command(line + "sound")
    for number, (kind, damage) in enumerate(DAMAGE[name].items()):
        damage(shutil.copytree("sound", Path(str(number))) / name)
        before, outcome = files(str(number)), command(line + str(number))
        assert (outcome.exit_code, outcome.stderr.count("\n")) == (2, 1), kind
        assert name in outcome.stderr or kind in ("missing", "another rate")
        assert files(str(number)) == before
