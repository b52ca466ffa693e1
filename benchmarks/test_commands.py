"""What the command line adds to the same work in a plain script. Each is a process of its own, start included."""

import itertools
import subprocess
import sys

import pytest

PLAIN = """
import torch, kfac_family as kf
from kfac_analysis.problems import PROBLEMS
problem = PROBLEMS[{problem!r}](None)
model, train = problem.model().to({device!r}), problem.train.to(torch.device({device!r}), torch.float32)
opt = kf.KFAC(model, weight_decay=problem.weight_decay)
for _ in range({steps}):
    batch = train[torch.randint(len(train), (problem.batch_size,))]
    opt.step(lambda: problem.loss(model(batch.inputs), batch.targets))
"""
WORK = {"small-cnn": 100, "generated-curves-autoencoder": 40}


def python(code, *arguments):
    subprocess.run([sys.executable, "-c", code, *map(str, arguments)], check=True, capture_output=True)


def command(*arguments):
    python("from kfac_analysis.cli import app; app()", *arguments)


@pytest.mark.parametrize("problem", WORK)
@pytest.mark.parametrize("name", ["train", "run and report"])
def test_command(name, problem, device, tmp_path, ratio):
    folders, steps = (tmp_path / str(number) for number in itertools.count()), WORK[problem]
    (file := tmp_path / "one.toml").write_text(
        f'problems = ["{problem}"]\nmethods = ["kfac"]\nsteps = {steps}\nseeds = 1'
    )

    def work():
        if name == "train":
            command("train", problem, "--steps", steps, "--device", device, "--out", next(folders))
        else:
            command("run", file, "--device", device, "--out", folder := next(folders))
            command("report", folder)

    script = PLAIN.format(problem=problem, device=str(device), steps=steps)
    ratio(work, lambda: python(script), rounds=1, unit="plain scripts", memory=False)
