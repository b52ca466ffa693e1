"""The soak's verdicts, on made-up runs and on short real ones."""

import csv
import math

import pytest
import soak
import torch

import kfac_family as kf


def run(losses, norms=(1, 1, 1, 1), tasks=(0, 0, 0, 0)):
    return [soak.Evaluation(*each) for each in zip((100, 200, 300, 400), tasks, losses, norms, strict=False)]


# With a margin of 0.5, the allowances from step 200 are 4.5, 2.5 and 2.5. The bound on the norm is 6.
ADAMS = [run([4, 3, 1, 2]), run([3, 2, 5, 5], norms=[1, 2, 2, 2])]


@pytest.mark.parametrize(
    ("losses", "ratio", "step", "verdict"),
    [
        ([99, 4.5, 2, 2], 1, 200, "pass"),
        ([1, 1, 5, 1], 2, 300, "fail"),
        ([1, 1, 1, 3], 1.2, 400, "fail"),
        ([1, 1, math.nan, 1], math.inf, 300, "fail"),
        ([1], math.inf, 200, "fail"),
    ],
)
def test_the_loss_is_held_to_the_best_of_adam_so_far(losses, ratio, step, verdict):
    row = soak.judge(run(losses), ADAMS, [0.5])
    assert (row["worst_ratio"], row["worst_step"], row["verdict"]) == (ratio, step, verdict)


@pytest.mark.parametrize(("norm", "verdict"), [(6, "pass"), (6.1, "fail"), (math.nan, "fail")])
def test_weights_that_grow_fail_at_a_good_loss(norm, verdict):
    assert soak.judge(run([1, 1, 1, 1], norms=[1, 2, norm, 3]), ADAMS, [0.5])["verdict"] == verdict


def test_a_new_task_starts_the_judging_again():
    adam, own = (run(losses, tasks=[0, 0, 1, 1]) for losses in ([1, 1, 9, 4], [1, 1, 99, 9]))
    row = soak.judge(own, [adam], [0.5, 2])
    assert (row["worst_ratio"], row["worst_step"], row["verdict"]) == (0.9, 400, "pass")


@pytest.mark.parametrize(("lr", "status"), [(1e-2, 0), (10, 1), (-1, 1)], ids=["sound", "diverges", "raises"])
def test_the_status_and_the_table_follow_the_verdict(lr, status, tmp_path, monkeypatch):
    monkeypatch.setattr(kf, "METHODS", {"trial": lambda model: soak.adam(model, lr)})
    monkeypatch.setattr(torch, "set_num_threads", lambda count: None)
    out = tmp_path / "soak.csv"
    arguments = ["--methods", "trial", "--problems", "change-of-task", "--batches", "32", "--steps", "400"]
    assert soak.main([*arguments, "--out", str(out)]) == status
    (row,) = csv.DictReader(out.read_text().splitlines())
    assert (row["verdict"], bool(row["error"])) == (["pass", "fail"][status], lr < 0)
