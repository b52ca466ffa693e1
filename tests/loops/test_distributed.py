import os
import socket
import subprocess
import sys
from functools import cache
from itertools import pairwise
from pathlib import Path

import pytest
import torch

from kfac_family.core.ranks import MESSAGE_BYTES, share_out
from loops.harness import EXAMPLES, accuracy_in, assert_identical
from loops.ranks import EXACT, WIDTHS, pairs

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="the ranks are forked, and meet on the interface lo"),
    pytest.mark.xdist_group("ranks"),
]
SIZES = (2, 3)
LAYERS = [(inputs + 1, outputs) for inputs, outputs in pairwise(WIDTHS)]
NUMBER = 8  # bytes


def python(*arguments):
    settings = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    path = os.pathsep.join([str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH", "")])
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        env=os.environ | settings | {"PYTHONPATH": path},
        capture_output=True,
        text=True,
        timeout=280,
    )
    assert done.returncode == 0, done.stderr[-5000:]
    return done.stdout


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    """By world size, what each rank found."""
    folder = tmp_path_factory.mktemp("ranks")
    python("-m", "loops.ranks", folder, *SIZES)
    return {
        size: [torch.load(folder / f"{size}-{rank}.pt", weights_only=True) for rank in range(size)] for size in SIZES
    }


@cache
def alone(case, method):
    return EXACT[case][0](method).result()


@pytest.mark.parametrize(
    ("size", "case", "method"), [(size, *pair) for size in SIZES for pair in pairs(size) if pair[0] in EXACT]
)
def test_the_ranks_reach_the_weights_of_one_process(results, size, case, method):
    found, expected = results[size][0][case, method], alone(case, method)
    torch.testing.assert_close(found["weights"], expected["weights"], rtol=0, atol=1e-10)
    assert found["losses"] == pytest.approx(expected["losses"], abs=1e-10)


@pytest.mark.parametrize("size", SIZES)
def test_the_ranks_stay_bit_identical(results, size):
    first, *others = ({pair: rank[pair] for pair in pairs(size)} for rank in results[size])
    for other in others:
        assert_identical(other, first)


def test_replays_do_not_hold_back_the_broadcast_of_buffers(results):
    for first, *others in results.values():
        assert first["running_statistics"][2].any()
        for other in others:
            assert_identical(other["running_statistics"], first["running_statistics"])


def test_what_cannot_work_is_refused_on_every_rank(results):
    for rank in (rank for ranks in results.values() for rank in ranks):
        sharded, static, apart, in_doubt = rank["refusals"]
        assert "averaged or added" in in_doubt
        assert "FSDP" in sharded
        assert "static_graph" in static
        assert "warm start ran outside" in apart


@pytest.mark.parametrize("size", SIZES)
def test_the_traffic_is_that_of_the_documented_formulas(results, size):
    sizes, digest, loss = MESSAGE_BYTES // NUMBER * size, size, 1
    squares = sum(a * a + g * g for a, g in LAYERS)
    sums = sum(a + g + 2 for a, g in LAYERS)
    parameters = sum(a * g for a, g in LAYERS)
    roots = sum((a - 1) ** 2 + g * g + g for a, g in LAYERS)
    statistics = [digest, digest, squares + len(LAYERS)]
    secants = [digest, digest, sum(a * a for a, _ in LAYERS) + sums, loss, digest, sums]
    expected = {  # the numbers in each all-reduce, and how many lists of shapes are gathered
        ("kfac-paper", 1): ([sizes, loss], 0),
        ("kfac-paper", 2): ([sizes, loss, *statistics], 0),
        ("kfac-paper", 4): ([sizes, loss, *statistics, digest, squares], 1),
        ("kbfgs-paper", 1): ([sizes, loss, *secants], 0),
        ("shampoo", 2): ([sizes, loss, digest, roots], 1),
        ("newton-cg-paper", 1): ([sizes, loss, *3 * [parameters]], 0),
    }
    for rank in results[size]:
        for step, (numbers, gathered) in expected.items():
            assert rank["traffic"][step]["reduced"] == [NUMBER * count for count in numbers], step
            assert rank["traffic"][step]["gathered"] == gathered


@pytest.mark.parametrize("size", SIZES)
def test_each_factorisation_is_done_once_and_the_work_is_within_the_documented_bound(results, size):
    done = [rank["traffic"]["kfac-paper", 4]["factorised"] for rank in results[size]]
    assert sorted(width for widths in done for width in widths) == sorted(width for sides in LAYERS for width in sides)
    costs = [a**3 + g**3 for a, g in LAYERS]
    loads = [sum(width**3 for width in widths) for widths in done]
    assert max(sum(costs) / size, max(costs)) <= max(loads) < sum(costs) / size + max(costs)
    owners = share_out(costs, size)
    assert loads == [
        sum(cost for cost, owner in zip(costs, owners, strict=True) if owner == rank) for rank in range(size)
    ]


def test_the_example_learns_under_torchrun():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    options = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    assert accuracy_in(python("-m", "torch.distributed.run", *options, EXAMPLES / "distributed.py")) > 0.8
