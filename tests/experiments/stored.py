"""Writes the stored experiment of the present format version: `PYTHONPATH=tests python -m experiments.stored`.

Run it only while that version is unreleased. After a release, raise the version and keep the old folder.
"""

from pathlib import Path

from experiments.samples import PROBLEM, run
from kfac_analysis.stored import FORMAT_VERSION

FOLDERS = Path(__file__).with_name("folders")
EXPERIMENT = {
    "steps": 4,
    "seeds": [7],
    "tuning": {"trials": 2, "steps": 2},
    "problems": {"small": {"problem": PROBLEM, "target": 0.5}},
    "methods": {
        "adam": {"search": {"lr": [1e-3, 0.1], "momentum": [0.5, 0.99]}},
        "wild": {"method": "sgd", "lr": 1e30, "search": {}},
        "composed": {
            "method": "second-order",
            "lr": 0.1,
            "damping": {"part": "constant", "value": 1},
            "options": {"estimator": {"part": "kfac"}},
            "search": {},
        },
    },
}
# Stored in version-1-decay, by the release that wrote format 1.
DECAY = {
    "steps": 4,
    "seeds": [7],
    "problems": {"small": {"problem": PROBLEM, "target": 0.5}},
    "methods": {
        "AdamW": {"method": "torch.optim:AdamW"},
        "Adam": {"method": "torch.optim:Adam"},
        "light": {"method": "adam", "weight_decay": 0.0},
    },
}

if __name__ == "__main__":
    for lock in run(EXPERIMENT, FOLDERS / f"version-{FORMAT_VERSION}").folder.rglob("*.lock"):
        lock.unlink()
