import sys

import pytest

from kfac_analysis.training import run as training


@pytest.fixture(autouse=True)
def _in_an_empty_folder(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))


@pytest.fixture
def steps_taken(monkeypatch):
    """The index of each step that a run takes. Rehearsals and measurements of memory do not count."""
    taken, real_step = [], training._step

    def step(trainer, **keywords):
        taken.append(trainer.steps)
        real_step(trainer, **keywords)

    monkeypatch.setattr(training, "_step", step)
    return taken
