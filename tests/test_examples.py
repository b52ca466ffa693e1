"""Each example runs, and each extension does what it claims."""

import io
import os
import re
import runpy
import shutil
import subprocess
import sys
import tomllib
from copy import deepcopy
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import kfac_family as kf
import oracles

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture(autouse=True)
def _own_adapters(monkeypatch):
    monkeypatch.setattr(kf.ADAPTERS, "_entries", dict(kf.ADAPTERS))


@pytest.mark.parametrize(
    ("name", "shows"),
    [
        ("sr1_factor", r"conv +Kronecker\(Cholesky, SR1\)"),
        ("damping_policy", r"lambda \d\.\de-0[34]"),
        ("bilinear_adapter", r"bilinear +Kronecker.*\(10, 3\)(.|\n)*-> 0\.0000"),
        ("unitwise_rule", r"conv +Unitwise"),
        ("diagonal_source", r"linear +Kronecker"),
        ("tridiagonal_solver", r"linear +Kronecker"),
        ("cnn", r"conv +Kronecker"),
        ("rnn", r"weight_hh_l0.*recurrent +Kronecker"),
    ],
)
def test_script_trains(name, shows, capsys):
    runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
    printed = capsys.readouterr().out
    first, last = map(float, re.search(r"loss (\S+) -> (\S+)", printed).groups())
    assert last < first / 2
    assert re.search(shows, printed), printed


def test_sr1_recovers_an_inverse_from_as_many_pairs_as_it_has_rows():
    factor = runpy.run_path(str(EXAMPLES / "sr1_factor.py"))["SR1"]()
    curvature = oracles.damped(oracles.second_moment(torch.randn(30, 3).double()), 1.0)[None]
    state = factor.initial(curvature[..., :1])
    for s in torch.randn(3, 1, 3, 1).double():
        state = factor.update(state, kf.SecantPair(s, curvature @ s), torch.tensor(True))
    assert oracles.error(state, curvature.inverse()) < 1e-12


class ConvRecurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.lstm, self.head = nn.Conv1d(2, 4, 3), nn.LSTM(4, 6, batch_first=True), nn.Linear(6, 2)

    def forward(self, x):
        return self.head(self.lstm(self.conv(x).mT)[0][:, -1])


def test_new_factor_trains_every_layer_and_resumes_with_no_further_code():
    ksr1 = runpy.run_path(str(EXAMPLES / "sr1_factor.py"))["ksr1"]
    model, x = ConvRecurrent(), torch.randn(32, 2, 6)

    def train(model, opt):
        return [opt.step(lambda: F.mse_loss(model(x), x[..., -2])) for _ in range(12)]

    opt, file = ksr1(model, damping=0.01), io.BytesIO()
    losses = train(model, opt)
    assert {row.approximation for row in opt.summary().rows} == {"Kronecker(Cholesky, SR1)"}
    for block in opt.preconditioner.blocks:
        inverse = block.rule.learnt["outputs"][0]
        assert not torch.equal(inverse, oracles.identity_like(inverse))
        assert torch.linalg.eigvalsh(inverse)[0] > 0
    torch.save(opt.state_dict(), file)
    twin = deepcopy(model)
    resumed = ksr1(twin, damping=0.01)
    resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert train(twin, resumed)[-1] == train(model, opt)[-1] < losses[0] / 4
    assert torch.equal(oracles.weights(twin), oracles.weights(model))


def test_installed_package_adds_a_method(tmp_path):
    project = tomllib.loads((EXAMPLES / "plugin" / "pyproject.toml").read_text())["project"]
    ((group, points),) = project["entry-points"].items()
    ((name, target),) = points.items()
    shutil.copy(EXAMPLES / "plugin" / "kfac_quadratic.py", tmp_path)
    info = tmp_path / "kfac_quadratic-0.1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {project['name']}\nVersion: {project['version']}\n")
    (info / "entry_points.txt").write_text(f"[{group}]\n{name} = {target}\n")
    program = f"""
import torch, kfac_family as kf
torch.manual_seed(0)
model, x = torch.nn.Linear(3, 3), torch.randn(32, 3)
opt = kf.METHODS[{name!r}](model)
losses = [opt.step(lambda: torch.nn.functional.mse_loss(model(x), x)) for _ in range(10)]
print(float(losses[-1] / losses[0]))
"""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")])}
    assert name not in kf.METHODS
    assert float(subprocess.check_output([sys.executable, "-c", program], env=environment, text=True)) < 1e-4
