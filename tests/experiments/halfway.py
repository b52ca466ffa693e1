"""Wrote the folders that were stopped halfway. It runs only under release 0.1.0, whose format they record.

With that release's source in RELEASE:
`PYTHONPATH=RELEASE:RELEASE/layers:RELEASE/analysis:tests python -P -m experiments.halfway`.
"""

import json
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import kfac_analysis as ka
from experiments.samples import PROBLEM, run, stored_runs
from kfac_analysis.stored import FORMAT_VERSION
from kfac_analysis.training.trainer import Trainer

FOLDER = Path(__file__).with_name("folders") / "version-1-halfway"
STEPS, STOPPED_AT = 12, 7
SETTINGS = {"steps": STEPS, "evaluate_every": 3, "dtype": "float64"}
EXPERIMENT = SETTINGS | {
    "seeds": [7],
    "tuning": {"trials": 3},
    "problems": {"small": {"problem": PROBLEM}},
    "methods": {"adam": {"search": {"lr": [1e-3, 0.1]}}, "kfac": {"search": {"lr": [0.1, 1.0]}}},
}
ENDED = 4  # Adam's three trials and K-FAC's first


def train(out):
    return ka.train(PROBLEM, "kfac", out=out, progress=False, **SETTINGS)


def interrupted(work, when):
    """As by Ctrl-C, with a checkpoint after every step."""
    real_step = Trainer.step

    def step(trainer):
        if trainer.steps == STOPPED_AT and when():
            raise KeyboardInterrupt
        real_step(trainer)

    always = patch.multiple("kfac_analysis.training.run", CHECKPOINT_SECONDS=0, CHECKPOINT_COST_RATIO=0)
    with always, patch.object(Trainer, "step", step), suppress(KeyboardInterrupt):
        work()


def final_losses(run_metrics, experiment):
    trials = {name: trial.metrics[-1]["train_loss"] for name, trial in stored_runs(experiment).items()}
    return {"run": run_metrics[-1]["train_loss"], "experiment": dict(sorted(trials.items()))}


if __name__ == "__main__":
    if FORMAT_VERSION != 1:
        raise SystemExit(f"{ka.__file__} is not release 0.1.0.")
    experiment = FOLDER / "experiment"
    interrupted(lambda: train(FOLDER / "run"), lambda: True)
    interrupted(lambda: run(EXPERIMENT, experiment), lambda: len(stored_runs(experiment)) == ENDED)
    for lock in FOLDER.rglob("*.lock"):
        lock.unlink()
    with TemporaryDirectory() as scratch:
        unbroken = final_losses(train(Path(scratch, "run")).metrics, run(EXPERIMENT, Path(scratch, "all")).folder)
    (FOLDER / "unbroken.json").write_text(json.dumps(unbroken, indent=2) + "\n")
