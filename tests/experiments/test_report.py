"""Tables and figures, mostly of curves that were written by hand."""

import csv
import math
from dataclasses import replace
from pathlib import Path

import pytest
from matplotlib.image import imread
from matplotlib.text import Text

import kfac_analysis as ka
from cli.samples import small_problem
from experiments.samples import PROBLEM, TUNED, command, run, stored_runs
from kfac_analysis.experiments.document import Node
from kfac_analysis.experiments.folder import ExperimentFolder
from kfac_analysis.experiments.reading import read_plan
from kfac_analysis.training.folder import RunFolder

# For each seed, the training loss after 0, 10 and 20 steps of half a second. The short curve diverged.
CURVES = {
    "adam": [[9, 5, 1], [9, 3, 2], [9, 7, 3]],
    "sgd": [[9, 6, 4], [9, 8, 6], [9, 2]],
    "rmsprop": [[9, 8, 7]] * 3,
}


def report_of_curves(**problem):
    experiment = {"steps": 20, "problems": {PROBLEM: problem}, "methods": list(CURVES)}
    folder = ExperimentFolder(Path("out"), read_plan(Node(experiment))[0])
    folder.create()
    for pairing in folder.plan.pairings:
        for settings, losses in zip(pairing.runs({}), CURVES[pairing.method], strict=True):
            rows = [
                {"step": 10 * i, "epoch": i, "seconds": 5.0 * i, "cpu_seconds": i}
                | {"train_loss": loss, "held_out_loss": loss + 1}
                for i, loss in enumerate(losses)
            ]
            stored = RunFolder(
                folder.path_of(settings),
                replace(settings, batch_size=8, l2=0.0),
                small_problem().fingerprint,
                lean=True,
            )
            with stored.claimed(defaults=None):
                stored.save_result(rows, None if len(losses) == 3 else "it blew up")
    return ka.report_experiment("out")


def test_the_summary_is_the_median_and_range_of_the_runs_that_finished():
    report = report_of_curves()
    assert report["summary"].column("train_loss") == [(2, 1, 3), (5, 4, 6), 7]
    assert report["summary"].column("diverged") == [0, 1, 0]
    assert report["divergences"].row(method="sgd", run="seed 2")["reason"] == "it blew up"


def test_time_to_a_given_target_is_interpolated():
    table = report_of_curves(target=4)["time-to-target"]
    assert table.column("reached") == ["3 of 3", "1 of 3", "0 of 3"]
    assert table.row(method="adam")["step"] == pytest.approx((12.5, 25 / 3, 17.5))
    assert table.row(method="adam")["held_out_loss"] == pytest.approx(5)
    assert table.column("seconds")[1:] == [(math.inf, 10, math.inf), math.inf]


def test_the_default_target_is_where_the_middle_methods_worst_seed_ended():
    assert report_of_curves()["time-to-target"].column("target") == [6, 6, 6]


def test_the_figure_shows_the_median_in_its_band_and_the_published_points():
    report = report_of_curves(methods={"adam": {"published": [[1, 4.5], [50, 0.1]]}})
    panel = report.figure("loss-epochs").axes[0]
    drawn = [line.get_xydata().tolist() for line in panel.lines]
    assert [[0, 9], [1, 5], [2, 2]] in drawn
    assert [[1, 4.5]] in drawn
    assert set(map(tuple, panel.collections[0].get_paths()[0].vertices)) == {(0, 9), (1, 3), (1, 7), (2, 1), (2, 3)}


@pytest.mark.parametrize("name", ["loss-steps", "loss-seconds", "sensitivity-lr"])
def test_crosses_stand_above_the_panel_within_its_width_and_below_its_title(name):
    wild = {"method": "sgd", "lr": 1e30, "search": {}}
    methods = {"adam": {"steps": 40, "search": {"lr": {"choices": [0.01, 1e30]}}}, "sgd": {"steps": 2}, "wild": wild}
    run(TUNED | {"methods": methods, "seeds": 1})
    figure = ka.report_experiment("out").figure(name)
    figure.draw_without_rendering()
    for panel in figure.axes:
        crosses = [line for line in panel.lines if line.get_marker() == "x"]
        places = [place for line in crosses for place in line.get_transform().transform(line.get_xydata())]
        assert places
        for x, y in places:
            assert panel.bbox.x0 - 1 <= x <= panel.bbox.x1 + 1
            assert panel.bbox.y1 + 5 < y < panel.title.get_window_extent().y0


def test_an_experiment_that_only_tunes_shows_its_best_trials():
    run(TUNED | {"seeds": 0})
    report = ka.report_experiment("out")
    for method in ("adam", "kfac"):
        trials = [result for result in stored_runs("out").values() if result.method == method]
        best = min(trials, key=lambda trial: trial.metrics[-1]["train_loss"])
        row = report["summary"].row(method=method)
        assert (row["trials"], row["held_out_loss"]) == (3, best.metrics[-1]["held_out_loss"])
        assert row["tuned"].startswith(f"lr {best.lr}")
        warned = f"{row['method']} on small (the highest)" in report.heading
        assert warned == (best.lr == max(trial.lr for trial in trials))
    assert list(report.drawings) == ["sensitivity-lr", "sensitivity-damping"]


def test_labels_stay_text_everywhere():
    problem, methods = r"$\nope$ [/b] :smile:", ["=A1|B", r"_x_ $\bad{$ <b>"]
    Path("a.toml").write_text(
        f"steps = 2\nseeds = 1\ntuning.trials = 1\nproblems.'{problem}'.problem = '{PROBLEM}'\n"
        + "".join(
            f"methods.'{label}'.method = '{name}'\n" for label, name in zip(methods, ("adam", "rmsprop"), strict=True)
        )
    )
    progress = command("run a.toml --out out").stderr
    assert all(f"{problem}, {label}, seed 0" in progress for label in methods), progress

    report = ka.report_experiment("out")
    assert all(label in str(report) for label in (problem, *methods))
    for name in report.drawings:
        texts = [text for text in report.figure(name).findobj(Text) if not text.get_parse_math()]
        assert all(any(text.get_text().startswith(label) for text in texts) for label in (problem, *methods))
    report.save("saved", formats=())
    with Path("saved/summary.csv").open(newline="") as file:
        assert [row["method"] for row in csv.DictReader(file)] == ["'=A1|B", methods[1]]
    markdown = Path("saved/report.md").read_text()
    assert r"| =A1\|B |" in markdown
    assert r"| \_x\_ \$\\bad{\$ \<b> |" in markdown


def test_the_command_saves_png_pdf_markdown_and_csv():
    run(TUNED | {"seeds": 0, "methods": {"$a_{$": {"method": "sgd"}}})
    assert "$a_{$" in command("report out").stdout
    assert imread("out/report/sensitivity-lr.png").std() > 0
    assert Path("out/report/sensitivity-lr.pdf").read_bytes().startswith(b"%PDF")
    assert "![sensitivity-lr](sensitivity-lr.png)" in Path("out/report/report.md").read_text()
    assert len(Path("out/report/trials.csv").read_text().splitlines()) == 1 + 3


def test_a_method_as_the_target_stands_for_its_final_loss():
    assert report_of_curves(target="RMSprop")["time-to-target"].column("target") == [7, 7, 7]
    with pytest.raises(ka.InputError, match="Did you mean 'rmsprop'"):
        report_of_curves(target="rmsprob")
