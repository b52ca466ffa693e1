import json
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest
from matplotlib.image import imread
from typer.testing import CliRunner

import kfac_analysis as ka
from cli.samples import metrics_without_times, small_problem
from kfac_analysis.cli import app
from kfac_analysis.training import demo
from kfac_analysis.training.run import run
from kfac_analysis.training.settings import DEFAULT_PROBLEM, Settings


def command(line):
    return CliRunner().invoke(app, line, catch_exceptions=False)


@pytest.mark.usefixtures("small_mnist")
def test_train_leaves_a_folder_and_equals_the_python_call():
    flags = "--epochs 2 --batch-size 10 --lr 0.01 --option amsgrad=True --data-dir data"
    outcome = command(f"train MNIST_CNN --method Adam {flags} --out 'a [/b]'")
    assert outcome.exit_code == 0
    assert "a [/b]" in outcome.stdout
    folder = Path("a [/b]")
    stored = json.loads((folder / "settings.json").read_text())["settings"]
    assert (stored["problem"], stored["method"], stored["options"]) == ("mnist-cnn", "adam", {"amsgrad": True})
    assert all(imread(folder / f"loss-{axis}.png").std() > 0 for axis in ("epochs", "seconds"))

    result = ka.train("mnist-cnn", "adam", epochs=2, batch_size=10, lr=0.01, options={"amsgrad": True}, data_dir="data")
    assert metrics_without_times(result.folder) == metrics_without_times(folder)
    assert result.column("epoch") == [0, 1, 2]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("mnist-autoenocder", "Did you mean 'mnist-autoencoder'?"),
        ("mnist-cnn --method adma", "Did you mean 'adam'?"),
        ("mnist-cnn --data-dir nowhere", "train-images-idx3-ubyte.gz is missing"),
        ("--epochs 0", "epochs must be a whole number from 1 up"),
        ("--lr nan", "lr must be a finite number"),
        ("--momentum 1", "momentum must be at least 0 and below 1"),
        ("--seed -1", "seed must be"),
        ("--dtype half", "dtype must be float32 or float64"),
        ("--option fisher", "NAME=VALUE"),
        ("--option lr=1", "lr is a setting of its own"),
        ("adding-rnn --device cuda:99", "no device 'cuda:99'"),
        ("adding-rnn --batch-size 20001", "there are 20,000 training examples"),
        ("adding-rnn --method sgd --damping 1", "damping"),
        ("adding-rnn --method kfac --option colour=red", "colour"),
    ],
)
def test_a_mistake_gets_one_line_and_leaves_nothing(tmp_path, arguments, message):
    outcome = command(f"train {arguments}")
    assert outcome.exit_code == 2
    (line,) = outcome.stderr.splitlines()
    assert message in line
    assert list(tmp_path.iterdir()) == []


@pytest.mark.usefixtures("small_mnist")
def test_a_diverged_run_says_so_and_keeps_its_folder():
    outcome = command("train mnist-cnn --method sgd --lr 1e20 --batch-size 10 --data-dir data --out out")
    assert outcome.exit_code == 1
    assert "Diverged after" in outcome.stderr
    assert {"metrics.csv", "loss-epochs.png", "result.json"} <= {path.name for path in Path("out").iterdir()}


def test_a_users_name_is_not_read_as_markup(capsys):
    result = run(small_problem(), Settings(r"$\bad$ [/x]", "adam", steps=1), Path("out"))
    assert result.divergence is None
    assert "adam  epoch 0.2" in capsys.readouterr().err


def test_list_names_every_problem_and_method():
    listed = {line.split()[0] for line in command("list").stdout.splitlines()}
    assert listed >= {*ka.PROBLEMS, *ka.METHODS, "sgd", "adam", "rmsprop", "kbfgs-paper", DEFAULT_PROBLEM}


def test_help_does_not_load_torch():
    script = "import sys, kfac_analysis.cli; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def test_the_demo_runs_twice(monkeypatch):
    monkeypatch.setattr(demo, "PROBLEMS", {DEFAULT_PROBLEM: lambda data_dir: small_problem()})
    for number in (1, 2):
        outcome = command("demo --seconds 0.01")
        folder = Path(f"runs/demo-{number}")
        assert imread(folder / "race.png").std() > 0
        for method in ("kbfgs", "kfac", "adam"):
            loss = float(metrics_without_times(folder / method)[-1]["train_loss"])
            (row,) = (line for line in outcome.stdout.splitlines() if line.split()[:1] == [method])
            assert f"{loss:.2f}" in row


@pytest.mark.parametrize("line", ["run", "report", "merge shard"])
def test_a_missing_argument_is_named(line):
    """Older typer passes None instead, with newer click."""
    outcome = command(line)
    assert (outcome.exit_code, "Missing" in outcome.stderr) == (2, True)


def test_version():
    outcome = command("--version")
    assert (outcome.exit_code, outcome.stdout) == (0, f"kfac-family {version('kfac-family')}\n")
