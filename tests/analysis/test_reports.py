"""Tables, figures and the commands."""

import csv
import json

import pytest
import torch
import torch.nn.functional as F
from typer.testing import CliRunner

import kfac_analysis as ka
import oracles
from analysis.networks import with_closure
from kfac_analysis.cli import app

AWKWARD = "=[bold]$\\frac$<b>|"


def read(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def test_a_name_stays_text_in_every_output(tmp_path):
    report = ka.compare(*with_closure("mlp"), {AWKWARD: "kfac", "_hidden": "kbfgs"}, steps=2)
    assert AWKWARD in str(report)
    assert "&lt;b&gt;" in report._repr_html_()
    assert "=[bold]\\$\\\\frac\\$\\<b>\\|" in report["methods"].to_markdown()
    assert {AWKWARD, "_hidden"} <= {text.get_text() for text in report.figure("stages").legends[0].get_texts()}

    (tmp_path / "notes.txt").write_text("mine")
    report.save(tmp_path, ["png"])
    row = read(tmp_path / "methods.csv")[0]
    assert (row["method"], float(row["angle"])) == (f"'{AWKWARD}", report["methods"].rows[0]["angle"])
    assert {path.stem for path in tmp_path.glob("*.png")} == {"matrices", "spectra", "layers", "stages"}
    assert json.loads((tmp_path / "report.json").read_text())["kfac_family_format"] == 2
    assert (tmp_path / "notes.txt").read_text() == "mine"


def test_an_optimizer_without_a_matrix_still_gets_its_step_judged_and_its_figures():
    report = ka.compare(
        *with_closure("mlp"), {"lbfgs": lambda model: torch.optim.LBFGS(model.parameters(), max_iter=1)}, steps=2
    )
    assert 0 < report["methods"].row(method="lbfgs")["best_decrease"] < 1
    assert all(report.figure(name).axes for name in report.drawings)


def test_a_table_lines_up_and_spreads_its_estimates(tmp_path):
    table = ka.Table(
        "Title", [{"name": "漢字", "last": 1234.5}, {"name": "b", "x": ka.Estimate(1.0, 0.5, 2.0), "last": -1}]
    )
    assert str(table).splitlines() == [
        "Title",
        "name           x  last",
        "----  ----------  ----",
        "漢字           -  1234",
        "b     1 [0.5, 2]    -1",
    ]
    table.save(tmp_path / "table.csv")
    assert read(tmp_path / "table.csv")[1] == {"name": "b", "x": "1.0", "x_low": "0.5", "x_high": "2.0", "last": "-1"}


@pytest.fixture
def tiny(monkeypatch, tmp_path):
    _, x, y = oracles.classification(32)
    problem = ka.Problem(lambda: oracles.mlp(4, 3, 3), F.cross_entropy, ka.Examples(x, y), ka.Examples(x, y), 8)
    monkeypatch.setitem(ka.PROBLEMS._all(), "tiny", lambda data_dir: problem)
    monkeypatch.chdir(tmp_path)


@pytest.mark.usefixtures("tiny")
@pytest.mark.parametrize("matrix_free", [False, True])
def test_devices_agree(device, matrix_free):
    stream = torch.get_rng_state()
    report = ka.compare_problem(
        "tiny",
        ["ekfac", "kbfgs"],
        examples=16,
        after=3,
        devices=f"cpu,{device}",
        dtype="float64",
        steps=3,
        matrix_free=matrix_free,
        probes=4,
    )
    differences = {row["matrix"]: row["difference"] for row in report["agreement"].rows}
    assert {"hessian", "ggn", "empirical", "kfac (live), as it is", "kbfgs, as it is"} <= differences.keys()
    assert max(value for name, value in differences.items() if name != "ekfac, as it is") < 1e-8
    assert report["devices"].column("device") == ["cpu", str(device)]
    assert torch.equal(torch.get_rng_state(), stream)


@pytest.mark.usefixtures("tiny")
def test_the_command_prints_and_saves_what_the_function_returns(tmp_path):
    result = CliRunner().invoke(
        app, "compare TINY --examples 16 --methods kfac,adam --steps 2 --matrix-free --probes 4"
    )
    assert result.exit_code == 0, result.output
    assert (
        str(ka.compare_problem("TINY", ["kfac", "adam"], examples=16, steps=2, matrix_free=True, probes=4))
        in result.output
    )
    (folder,) = (tmp_path / "runs").iterdir()
    assert {"methods.csv", "density.png", "errors.pdf"} <= {path.name for path in folder.iterdir()}


@pytest.mark.usefixtures("tiny")
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("compare tiny", "examples is 256, but there are 32"),
        ("compare tiny --examples 8 --max-gib 1e-9", "--matrix-free"),
        ("compare tiny --examples 8 --devices cpu,tpu", "no device 'tpu'"),
        ("compare tiny --examples 8 --batch-size 9", "batch_size is 9"),
        ("compare tiny --methods kfak", "Did you mean 'kfac'"),
        ("compare tiny --damping -1", "damping must lie"),
        ("compare tiny --out taken/inside", "taken is a file"),
        ("study --seeds 0", "seeds must be"),
    ],
)
def test_mistakes_get_one_line(tmp_path, arguments, message):
    (tmp_path / "taken").touch()
    result = CliRunner().invoke(app, arguments)
    assert (result.exit_code, len(result.output.splitlines())) == (2, 1)
    assert message in result.output


@pytest.mark.parametrize(("name", "size"), [("small-autoencoder", 2008), ("small-cnn", 956), ("small-lstm", 781)])
def test_the_small_problems_have_their_stated_sizes_and_a_gradient_everywhere(name, size):
    problem = ka.PROBLEMS[name](None)
    model, batch = problem.model(), problem.train[:64]
    assert int(oracles.gradient(model, problem.loss(model(batch.inputs), batch.targets)).count_nonzero()) == size
