"""Times work beside a reference, turn and turn about, so that a drift of the machine's speed cancels."""

import statistics
import time

import pytest
import torch

from kfac_analysis import Table
from kfac_analysis.training.memory import peak_bytes

ROWS = []


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", help="where to run the benchmarks, such as cuda")
    parser.addoption("--results", help="a CSV file for the ratios")


@pytest.fixture
def device(request):
    return torch.device(request.config.getoption("--device"))


@pytest.fixture
def ratio(benchmark, request, device):
    """`ratio(work, reference, rounds)` reports the time of `work` in units of `reference`, and the memory of both.

    It is the ratio of the medians, or with `average` of the means, for work that is uneven by design.
    `peak` replaces the bytes of one call of `work`, where that is not the dearest.
    """

    def finished(function):
        function()
        if device.type == "cuda":
            torch.cuda.synchronize()

    def measure(work, reference, rounds, unit="gradient times", average=False, target=None, peak=None, memory=True):
        references = []

        def time_reference():
            start = time.perf_counter()
            finished(reference)
            references.append(time.perf_counter() - start)

        peaks = {"peak_mb": peak or peak_bytes(work), "unit_peak_mb": peak_bytes(reference)} if memory else {}
        benchmark.pedantic(lambda: finished(work), setup=time_reference, rounds=rounds)
        centre = statistics.mean if average else statistics.median
        own, base = centre(benchmark.stats.stats.data), centre(references)
        row = {"ratio": own / base, "target": target, "unit": unit, "unit_ms": base * 1e3}
        row |= {name: size / 1e6 for name, size in peaks.items()}
        benchmark.extra_info.update(row)
        rounded = {name: float(f"{cell:.3g}") if isinstance(cell, float) else cell for name, cell in row.items()}
        ROWS.append({"benchmark": request.node.name.removeprefix("test_"), **rounded})

    return measure


def pytest_terminal_summary(terminalreporter, config):
    if ROWS:
        table = Table("Ratios", ROWS)
        terminalreporter.line(str(table))
        if path := config.getoption("--results"):
            table.save(path)
