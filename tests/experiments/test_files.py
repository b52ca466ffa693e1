"""Experiment files as users write them, mistakes included."""

import sys
from pathlib import Path

import pytest

import kfac_analysis as ka
from experiments.samples import PROBLEM, command, one_run, run, stored_runs
from kfac_analysis.experiments.document import Node
from kfac_analysis.experiments.reading import read_plan

FILE = f"""\
steps = 2
seeds = [
    4,
]
schedule = "linear"
[tuning]
trials = 1
select = "train_loss"
[problems.small]
problem = "{PROBLEM}"
batch_size = 4
[methods.adam]
options.amsgrad = true
search.lr = [0.001, 0.1]
[methods.kfac]
options.fisher = "exact"
search.options.decay = [0.5, 0.9]
[methods.mine]
method = "second-order"
lr = 0.1
damping = {{ part = "constant", value = 1.0 }}
options.estimator = {{ part = "kfac" }}
options.steps = [
    {{ part = "momentum" }},
]
[methods.other]
method = "torch.optim:Adagrad"
options.lr_decay = 0.1
"""


def plan_of(content):
    return read_plan(Node.of(content))[0]


@pytest.mark.parametrize(
    ("right", "wrong", "place", "hint"),
    [
        ("steps = 2", "step = 2", "1, step", "Did you mean 'steps'?"),
        ("steps = 2", 'steps = "2"', "1, steps", "a whole number"),
        ("steps = 2", "", "12, methods.adam", "no budget"),
        ("    4,", "    4.5,", "2, seeds", "a whole number"),
        ('"linear"', '"linaer"', "5, schedule", "Did you mean 'linear'?"),
        ('schedule = "linear"', 'device = "cuda:99"', "5, device", "no device 'cuda:99'"),
        ("trials = 1", "trails = 1", "7, tuning.trails", "Did you mean 'trials'?"),
        ("trials = 1", f"trials = {10**12}", "7, tuning.trials", "from 0 to 1,000"),
        ('"train_loss"', '"training_loss"', "8, tuning.select", "Did you mean 'train_loss'?"),
        (PROBLEM, "small-cn", "10, problems.small.problem", "Did you mean 'small-cnn'?"),
        (PROBLEM, PROBLEM[:-1], "10, problems.small.problem", f"Did you mean '{PROBLEM}'?"),
        (PROBLEM, "collections:Counter", "10, problems.small.problem", "not a kfac_analysis.Problem"),
        ("batch_size = 4", "batch_size = 44", "11, problems.small.batch_size", "43 training examples"),
        ("batch_size = 4", "methods.adma.lr = 1", "11, problems.small.methods.adma", "Did you mean 'adam'?"),
        ("[methods.adam]", "[methods.adma]", "12, methods.adma", "Did you mean 'adam'?"),
        ("amsgrad", "amsgard", "13, methods.adam.options.amsgard", "Did you mean 'amsgrad'?"),
        ("[0.001, 0.1]", "[0.1, 0.001]", "14, methods.adam.search.lr", "low < high"),
        ("[methods.kfac]", "[methods.ADAM]", "15, methods.ADAM", "listed twice"),
        ("options.fisher", "options.fischer", "16, methods.kfac.options.fischer", "Did you mean 'fisher'?"),
        ('"exact"', '"exakt"', "16, methods.kfac.options.fisher", "Did you mean 'exact'?"),
        ("options.decay", "options.decai", "17, methods.kfac.search.options.decai", "Did you mean 'decay'?"),
        ("value =", "valeu =", "21, methods.mine.damping.valeu", "Did you mean 'value'?"),
        ('"momentum"', '"momentun"', "23, methods.mine.options.steps.part", "Did you mean 'momentum'?"),
        (":Adagrad", ".adagard", "27, methods.other.method", "Did you mean 'torch.optim.Adagrad'?"),
        ("optim:Adagrad", "nn:Linear", "27, methods.other.method", "not a torch.optim.Optimizer"),
        ("lr_decay", "lr_decai", "28, methods.other.options.lr_decai", "Did you mean 'lr_decay'?"),
        ("options.lr_decay", "momentum", "28, methods.other.momentum", "Unknown setting 'momentum'"),
    ],
)
def test_a_mistake_is_named_at_its_place_before_anything_runs(right, wrong, place, hint):
    Path("a.toml").write_text(FILE.replace(right, wrong), newline="\r\n")
    outcome = command("run a.toml")
    (line,) = outcome.stderr.splitlines()
    assert outcome.exit_code == 2
    assert line.startswith(f"Error: a.toml, line {place}: ")
    assert hint in line
    assert list(Path().iterdir()) == [Path("a.toml")]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (FILE.encode("utf-16"), "Save it as UTF-8"),
        (b"steps = 1\nsteps = 2\n", "not valid TOML.*line 2"),
        (b"", "Name at least one method"),
        (b"#" * 100_001, "larger than"),
        (b'steps = 1\nseeds = 0\nmethods = ["adam"]\nproblems = ["small-cnn"]', "nothing to run"),
    ],
    ids=["utf-16", "syntax", "empty", "large", "idle"],
)
def test_a_file_that_cannot_be_used_says_why(content, cause):
    Path("a.toml").write_bytes(content)
    with pytest.raises(ka.InputError, match=cause):
        run("a.toml")


@pytest.mark.parametrize(("size", "seeds"), [(4, 1000), (1000, 1)])
def test_too_many_runs_are_refused(size, seeds):
    problems, methods = ({f"n{i}": entry for i in range(size)} for entry in ({"problem": PROBLEM}, {"method": "sgd"}))
    with pytest.raises(ka.InputError, match="at most 10,000"):
        run({"steps": 1, "seeds": seeds, "problems": problems, "methods": methods})


def test_a_file_from_windows_in_capitals_runs_like_a_clean_one():
    shouted = FILE.upper().replace("TRUE", "true")
    for path in (PROBLEM, "torch.optim:Adagrad"):
        shouted = shouted.replace(path.upper(), path)
    Path("clean.toml").write_text(FILE)
    Path("shouted.toml").write_text(shouted, encoding="utf-8-sig", newline="\r\n")
    clean, other = (ka.report_experiment(run(f"{name}.toml", name).folder) for name in ("clean", "shouted"))
    assert len(clean["summary"].rows) == 4
    assert other["curves"].column("train_loss") == clean["curves"].column("train_loss")


def test_the_closest_table_wins():
    plan = plan_of(
        {
            "epochs": 1,
            "lr": 1,
            "options": {"amsgrad": True, "maximize": True},
            "tuning": {"trials": 1, "seconds": 5},
            "problems": {"small-cnn": {"lr": 2, "methods": {"b": {"lr": 4, "steps": 7}}}, "small-lstm": {}},
            "methods": {"a": {"method": "adam"}, "b": {"method": "adam", "lr": 3, "options": {"Maximize": False}}},
        }
    )
    chosen = [(pairing.settings.lr, pairing.settings.epochs, pairing.settings.steps) for pairing in plan.pairings]
    assert chosen == [(2, 1, None), (4, None, 7), (1, 1, None), (3, 1, None)]
    assert [pairing.tuning.seconds for pairing in plan.pairings] == [5, 5, 5, 5]
    assert plan.pairings[1].tuning.steps is None
    assert plan.pairings[1].settings.options == {"amsgrad": True, "maximize": False}


def test_python_may_give_tuples_but_not_objects():
    as_tuple, as_list = (one_run("adam", tuning={"trials": 2}, search={"lr": ends}) for ends in ((0.1, 1), [0.1, 1]))
    assert plan_of(as_tuple) == plan_of(as_list)
    with pytest.raises(ka.InputError, match="import path"):
        run(one_run(object))


@pytest.mark.parametrize("home", [".", "beside"])
def test_the_users_module_is_found(home):
    Path("beside").mkdir()
    Path("beside/a.toml").write_text('steps = 1\nseeds = 1\nproblems = ["my_own:task"]\nmethods = ["my_own:Build"]')
    Path(home, "my_own.py").write_text(
        "import torch\nfrom cli.samples import small_problem as task\n"
        "def Build(model, weight_decay): return torch.optim.SGD(model.parameters(), 0.1, weight_decay=weight_decay)"
    )
    try:
        assert command("run beside/a.toml").exit_code == 0
    finally:
        sys.modules.pop("my_own", None)
    assert [(result.problem, result.divergence) for result in stored_runs("runs/a").values()] == [("my_own:task", None)]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("run a.toml --out a.toml", "a.toml is a file"),
        ("run a.toml --out a.toml/below", "a.toml is a file"),
        ("run a.toml --out .", "neither empty nor an experiment's folder"),
        ("run a.toml --shard 0/2", "I from 1 to N"),
        ("run b.toml", "b.toml"),
        ("report . --out a.toml", "a.toml is a file"),
        ("report .", "holds no experiment"),
        ("merge . --out both", "holds no experiment"),
    ],
)
def test_a_wrong_path_gets_one_line_and_changes_nothing(line, cause):
    Path("a.toml").write_text(FILE)
    outcome = command(line)
    (message,) = outcome.stderr.splitlines()
    assert (outcome.exit_code, cause in message) == (2, True)
    assert {path.name: path.read_text() for path in Path().iterdir()} == {"a.toml": FILE}


def test_the_example_runs():
    example = (Path(__file__).parents[2] / "examples" / "race.toml").read_text()
    Path("race.toml").write_text(example.replace("steps = 200", "steps = 2").replace("trials = 6", "trials = 1"))
    outcome = run("race.toml")
    assert (outcome.total, outcome.remaining, outcome.diverged) == (2 + 3 * 3, 0, 0)


@pytest.mark.parametrize(
    ("keys", "hint"),
    [
        ({"trials": 3}, r"under \[tuning\]"),
        ({"tuning": {"trials": 3, "seeds": 2}}, "top of the file"),
        ({"betas": [0.9, 0.99]}, "options.betas"),
        ({"problems": "small-cnn"}, "Expected a list"),
    ],
)
def test_a_key_in_the_wrong_place_or_form_is_shown_the_right_one(keys, hint):
    with pytest.raises(ka.InputError, match=hint):
        ka.run_experiment({"problems": ["small-cnn"], "methods": ["adam"], "steps": 1} | keys)
