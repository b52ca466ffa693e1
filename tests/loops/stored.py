"""Writes the stored checkpoints of the present format version: `PYTHONPATH=tests python -m loops.stored`.

Run it only while that version is unreleased. After a release, raise the version and keep the old file.
"""

from pathlib import Path

import torch

from kfac_family.engine.checkpoint import VERSION
from loops.harness import METHODS, Run

FOLDER = Path(__file__).with_name("checkpoints")
BEFORE, AFTER = range(7), range(7, 10)


def stored_run(method):
    run = Run(method, exact=False).train(BEFORE)
    return {"state": run.state(), "later weights": run.train(AFTER).weights}


if __name__ == "__main__":
    torch.save({method: stored_run(method) for method in METHODS}, FOLDER / f"version-{VERSION}.pt")
