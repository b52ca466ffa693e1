"""Wrote checkpoints with a side that would now be split. Like `write_catalogue`, it runs only under release 0.1.0."""

import gzip
from pathlib import Path

import torch
from torch import nn

import kfac_family as kf
from loops.catalogue import Case, CaseRun, method

FILE = Path(__file__).with_name("checkpoints") / "wide-version-1.pt.gz"


def wide():
    """Padded, so that the stored factors are nearly all zeros."""
    return nn.Sequential(nn.ZeroPad1d((0, 253)), nn.Linear(257, 4, bias=False))


CASES = {
    "kfac, dense": Case(method("kfac"), wide, steps=2),
    **{f"{name}, diagonal": Case(method(name, max_width=100), wide, steps=2) for name in ("kfac", "ekfac", "kbfgs")},
}

if __name__ == "__main__":
    if kf.__version__ != "0.1.0" or hasattr(kf, "as_mean"):  # a name that came after the release
        raise SystemExit(f"{kf.__file__} is not release 0.1.0.")
    runs = {name: CaseRun(case).train(range(case.steps)) for name, case in CASES.items()}
    stored = {name: {"state": run.state(), "later weights": run.later_weights()} for name, run in runs.items()}
    with gzip.open(FILE, "wb") as file:
        torch.save(stored, file)
