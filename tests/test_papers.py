"""The experiment files in papers/ and benchmarks/ stay valid, and each paper's quick version runs."""

from importlib.util import find_spec
from itertools import pairwise
from pathlib import Path

import pytest
import torch

import kfac_analysis as ka
from kfac_analysis.experiments.document import Node
from kfac_analysis.experiments.reading import read_plan
from kfac_analysis.training.methods import Method

ROOT = Path(__file__).parents[1]
FILES = sorted([*ROOT.glob("papers/*/*.toml"), *ROOT.glob("benchmarks/experiments/*.toml")])


def pairings(file):
    return read_plan(Node.read(file))[0].pairings


@pytest.mark.parametrize("file", FILES, ids=lambda file: f"{file.parent.name}/{file.stem}")
def test_every_method_in_a_file_can_be_built(file, monkeypatch):
    for peer in ("heavyball", "pytorch_optimizer", "singd"):
        if f'"{peer}' in file.read_text() and not find_spec(peer):
            pytest.skip("needs the peers extra")
    monkeypatch.syspath_prepend(file.parent)
    for pairing in pairings(file):
        for settings in pairing.trials() or [pairing.settings]:
            assert isinstance(Method(settings).build(torch.nn.Linear(2, 2))[0], torch.optim.Optimizer)


@pytest.mark.parametrize("paper", ["kbfgs", "newton-cg"])
def test_a_quick_version_has_every_method_of_its_paper(paper):
    def methods(*files):
        every = (pairing.settings for file in files for pairing in pairings(file))
        return {(settings.method, str(settings.options.get("repair"))) for settings in every}

    assert methods(ROOT / "papers" / paper / "quick.toml") == methods(*ROOT.glob(f"papers/{paper}/*.toml"))


def quick_report(paper, folder):
    outcome = ka.run_experiment(ROOT / "papers" / paper / "quick.toml", folder, progress=False)
    assert (outcome.remaining, outcome.diverged) == (0, 0)
    return ka.report_experiment(folder)


def test_quick_kbfgs_has_full_and_limited_memory_agree_while_no_pair_is_dropped(tmp_path):
    summary = quick_report("kbfgs", tmp_path)["summary"]
    for full, limited in (("K-BFGS.paper", "K-BFGS(L).paper"), ("kbfgs", "kbfgsl")):
        losses = (summary.where(method=method).column("train_loss") for method in (full, limited))
        assert next(losses) == pytest.approx(next(losses), rel=1e-3)


def test_quick_newton_cg_never_raises_the_objective_under_any_safeguard(tmp_path):
    report = quick_report("newton-cg", tmp_path)
    for row in report["summary"].rows:
        losses = report["curves"].where(problem=row["problem"], method=row["method"]).column("train_loss")
        assert len(losses) == 4
        assert all(after <= before for before, after in pairwise(losses))
        assert losses[-1] < losses[0]
