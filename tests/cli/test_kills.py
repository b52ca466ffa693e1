"""Real processes, stopped by real signals."""

import random
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

from cli.samples import metrics_without_times, small_problem
from kfac_analysis import InputError
from kfac_analysis.training.run import run
from kfac_analysis.training.settings import Settings

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")

# The real command, but saving after every step, so that many kills land inside a write.
PROGRAM = f"""
import signal, sys
signal.signal(signal.SIGINT, signal.default_int_handler)
sys.path.insert(0, {str(Path(__file__).parents[1])!r})
from cli.samples import small_problem
from kfac_analysis import PROBLEMS, cli
from kfac_analysis.training import run
PROBLEMS.register("small")(lambda data_dir: small_problem())
run.CHECKPOINT_SECONDS = run.CHECKPOINT_COST_RATIO = 0
cli.app()
"""


@contextmanager
def training(method, steps):
    """Yield a process that has begun to train in the folder `out`."""
    arguments = ["train", "small", "--method", method, "--steps", str(steps), "--out", "out"]
    with subprocess.Popen([sys.executable, "-c", PROGRAM, *arguments], stderr=subprocess.PIPE, text=True) as process:
        try:
            assert any("training loss" in line for line in process.stderr)
            yield process
        finally:
            process.kill()


def test_a_live_run_keeps_its_folder_to_itself_and_stops_cleanly_at_ctrl_c():
    with training("adam", 10**9) as process:
        with pytest.raises(InputError, match="Another process is training in out"):
            run(small_problem(), Settings("small", "adam", steps=10**9), Path("out"))
        process.send_signal(signal.SIGINT)
        assert process.stderr.read().splitlines()[-1] == "Interrupted. The same command continues the run."
        assert process.wait() == 130


@pytest.mark.slow
def test_a_run_killed_at_20_random_moments_ends_like_an_unbroken_one():
    settings, moments, reached = Settings("small", "kbfgs-paper", steps=1000), random.Random(0), set()
    for _ in range(20):
        with training(settings.method, settings.steps) as process:
            time.sleep(moments.uniform(0, 0.1))
        assert process.returncode == -signal.SIGKILL
        if Path("out/metrics.csv").exists():
            reached.add(metrics_without_times(Path("out"))[-1]["step"])
    assert len(reached) > 1
    assert run(small_problem(), settings, Path("out")).divergence is None
    run(small_problem(), settings, Path("whole"))
    assert metrics_without_times(Path("out")) == metrics_without_times(Path("whole"))
    assert list(Path("out").glob("*.partial")) == []


def test_ctrl_c_just_before_a_checkpoint_is_complete_stops_cleanly():
    interrupt = """
import torch.serialization
def interrupt(*args): raise KeyboardInterrupt
torch.serialization._open_zipfile_writer_buffer.__exit__ = interrupt
"""
    arguments = ["train", "small", "--method", "adam", "--steps", "5", "--out", "out"]
    ended = subprocess.run([sys.executable, "-c", interrupt + PROGRAM, *arguments], capture_output=True, text=True)
    assert ended.stderr.splitlines()[-1] == "Interrupted. The same command continues the run."
    assert ended.returncode == 130
