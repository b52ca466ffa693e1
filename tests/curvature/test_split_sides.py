"""Sides in diagonal blocks, against dense matrices with the other entries set to zero. Ranks run this as a script."""

import multiprocessing
import sys
from copy import deepcopy
from datetime import timedelta
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import kfac_analysis as ka
import kfac_family as kf
import oracles
from kfac_family.curvature.estimation import memory
from kfac_family.curvature.estimation.widths import within_entries, within_rows
from kfac_layers import Rows
from kfac_layers.blockwise import map_blocks, right_times, subdivided, times, to_dense
from loops.harness import METHODS, Run, accepts, assert_identical, build, through_a_file
from loops.test_distributed import python
from oracles import error, in_blocks

DEFAULTS = ["kfac", "ekfac", "kbfgs", "kbfgsl"]


def widths(opt):
    return [(block.widths["inputs"], block.widths["outputs"]) for block in opt.preconditioner.blocks]


def data(rows, inputs, classes=3):
    return torch.randn(rows, inputs).double(), torch.randint(classes, (rows,))


def loss_of(model, x, y):
    return lambda: F.cross_entropy(model(x), y)


@given(st.integers(1, 3), st.integers(2, 11), st.integers(1, 11))
def test_tall_tensors_act_as_their_dense_matrices(groups, size, width):
    width, x, m = min(width, size), torch.randn(groups, 20, size).double(), torch.randn(groups, size, 4).double()
    tall, dense = Rows.of(x).gram(width), in_blocks(x.mT @ x, width)
    assert error(to_dense(tall), dense) < 1e-12
    assert error(subdivided(x.mT @ x, width), tall) < 1e-12
    root, expected = map_blocks(torch.linalg.cholesky, tall), torch.linalg.cholesky(dense)
    for transposed, matrix in ((False, expected), (True, expected.mT)):
        assert error(times(root, m, transposed), matrix @ m) < 1e-12
        assert error(right_times(m.mT.contiguous(), root, transposed), m.mT @ matrix) < 1e-12
    for narrower in (each for each in range(1, width) if width % each == 0):
        assert error(to_dense(subdivided(tall, narrower)), in_blocks(dense, narrower)) < 1e-12


@pytest.mark.parametrize("biases", [0, 1, 2])
def test_the_widths_keep_their_limits_and_come_near_them(biases):
    for counted in (256, 257, 509, 1024, 1025, 2053, 3072, 5120, 5121, 50_257):
        for entries in (2**20, 3_000_000, 5120**2):
            size = counted + biases
            first = within_entries(size, biases, entries)
            assert (first == size) == (counted**2 <= entries)
            assert first <= 1.01 * entries / counted + biases
            for rows in (1, 300, 1000, 4096, 10**6):
                width, limit = within_rows(size, biases, first, rows), min(counted, entries // counted, max(256, rows))
                assert first == size or first % width == 0
                assert 0.49 * limit <= width <= min(first, max(256, rows) + biases)


def cnn():
    """With one channel, so that the oracle has the columns of a patch in the same order."""
    return nn.Sequential(nn.Conv2d(1, 7, 3), nn.Tanh(), nn.Flatten(), nn.Linear(28, 3))


@pytest.mark.parametrize(
    ("make", "shape", "options", "expected"),
    [
        (partial(oracles.mlp, 7, 11, 3), (7,), {"max_width": 6}, [(4, 3), (3, 3)]),
        (cnn, (1, 4, 4), {"max_width": 6}, [(4, 4), (0, 3)]),
        (partial(oracles.mlp, 521, 2, 263, 3), (521,), {}, [(174, 2), (3, 132), (132, 3)]),
    ],
)
def test_kfac_solves_with_the_diagonal_blocks_of_the_exact_factors(make, shape, options, expected, device):
    model, x, y = make().to(device, torch.float64), torch.randn(9, *shape).double().to(device), torch.arange(9) % 3
    loss = partial(F.cross_entropy, target=y.to(device))
    preconditioner = kf.Preconditioner(model, kf.ESTIMATORS["kfac"]("exact", "trace-ratio", **options))
    preconditioner.update(lambda: loss(model(x)))
    preconditioner.invert(0.01)
    assert [tuple(block.widths.values()) for block in preconditioner.blocks] == expected
    vector = {name: torch.randn_like(each) for name, each in model.named_parameters()}
    given, found = list(vector.values()), list(preconditioner.apply(vector).values())
    for at, (factors, sides) in enumerate(zip(oracles.kfac_factors(model, x, loss), expected, strict=True)):
        a, g = oracles.trace_ratio(*(in_blocks(each, max(1, b)) for each, b in zip(factors, sides, strict=True)), 0.01)
        solved = g.inverse() @ oracles.matrix_of(*given[2 * at : 2 * at + 2]) @ a.inverse()
        assert error(oracles.matrix_of(*found[2 * at : 2 * at + 2]), solved) < 1e-9


class Assorted(nn.Module):
    """A grouped convolution, a recurrent layer, twin layers that are stacked and a matrix with the fallback."""

    def __init__(self):
        super().__init__()
        self.conv, self.rnn = nn.Conv1d(4, 14, 3, groups=2), nn.RNN(14, 7, batch_first=True)
        self.twins, self.head = oracles.mlp(7, 7, 7), nn.Parameter(torch.randn(8, 7))

    def forward(self, x):
        return self.twins(self.rnn(self.conv(x.view(-1, 4, 6)).tanh().mT)[0][:, -1]) @ self.head.clone().T


@pytest.mark.parametrize(
    ("method", "options"),
    [
        ("kfac", {}),
        ("kfac", {"split": "exact"}),
        ("kfac", {"sharing": "reduce"}),
        ("kfac", {"time_series": "symmetric"}),
        ("kfac", {"time_series": "long"}),
        ("kfac", {"damping": kf.Relaxing(1e-5)}),
        ("kfac-paper", {}),
        ("ekfac", {}),
        ("foof", {}),
    ],
    ids=str,
)
def test_a_split_method_is_the_dense_one_on_masked_moments(method, options, device):
    model = Assorted().to(device, torch.float64)
    twin = deepcopy(model)
    split, dense = (build(method, m, max_width=w, inverses=2, **options) for m, w in ((model, 7), (twin, 100)))
    collect = dense.preconditioner.measurement.collect

    def masked(accumulator):
        statistics = collect(accumulator)
        for block in split.preconditioner.blocks:
            for name, moment in statistics.get(block.layout, {}).items():
                if width := block.rule.block_widths.get(name.split()[-1]):
                    moment.copy_(in_blocks(moment, width))
        return statistics

    dense.preconditioner.measurement.collect = masked
    for _ in range(5):
        x, y = (each.to(device) for each in data(40, 24, 8))
        found, expected = (oracles.update_of(opt, m, loss_of(m, x, y)) for opt, m in ((split, model), (dense, twin)))
        assert error(found, expected) < 1e-6
    assert "input side is in" in split.summary()


@pytest.mark.parametrize("stored", [True, False])
def test_each_block_of_a_secant_rule_learns_its_own_part_of_the_pairs(stored):
    model, (x, y) = nn.Linear(6, 7).double(), data(30, 6, 7)
    rule = kf.SecantKronecker(kf.HessianAction(stored), kf.BFGS(), kf.SquareRoot(), kf.PowellLM(), decay=0.0)
    opt = kf.SecondOrder(
        model, kf.Estimator(kf.Secant(), rule, inverses=kf.Interval(None), max_width=5), lr=0.3, damping=0.04
    )
    rows = oracles.with_ones(x)
    a = oracles.damped(in_blocks(oracles.second_moment(rows), 4), 0.2)
    h_a, h_g = a.inverse(), torch.eye(7).double()

    def means():
        z = model(x).detach()
        return z.mean(0), (z.softmax(1) - F.one_hot(y, 7)).mean(0)

    for _ in range(4):
        before, gradient = means(), oracles.gradient_matrix(model, F.cross_entropy(model(x), y))
        update = oracles.update_of(opt, model, loss_of(model, x, y))
        assert error(update, oracles.flat_of([-0.3 * h_g @ gradient @ h_a])) < 1e-9
        s, change = (new - old for new, old in zip(means(), before, strict=True))
        for part in (slice(0, 3), slice(3, 6), slice(6, 7)):
            repaired = oracles.powell(h_g[part, part], s[part], change[part])
            h_g[part, part] = oracles.bfgs(h_g[part, part], repaired, change[part] + 0.2 * repaired)
    assert widths(opt) == [(4, 3)]


@pytest.mark.parametrize("method", DEFAULTS)
@pytest.mark.parametrize(("width", "rows"), [(5120, 64), (5121, 1), (2053, 200)])
def test_the_state_of_wide_layers_stays_near_the_size_of_their_weights(method, width, rows):
    model, (x, y) = oracles.mlp(64, width, 64, 3).float(), data(rows, 64)
    opt = kf.METHODS[method](model)
    for _ in range(2):
        opt.step(loss_of(model, x.float(), y))
    assert not opt.diagnostics["skipped"]
    assert sum(row.bytes for row in opt.summary().rows) < 11 * oracles.weights(model).nbytes


def test_the_fallback_of_a_tied_head_is_split():
    model, tokens = nn.Embedding(4096, 128), torch.randint(4096, (32,))
    opt = kf.KFAC(model)
    opt.step(lambda: F.cross_entropy(model(tokens) @ model.weight.clone().T, tokens.roll(1)))
    assert opt.summary().rows[0].note.endswith("the output side is in 16 blocks of 256")


@pytest.mark.parametrize(
    ("inputs", "rows", "options", "expected"),
    [(256, 1, {}, 257), (1024, 1024, {}, 1025), (1024, 600, {}, 513), (1024, 1, {"dense": True}, 1025)],
)
def test_rows_or_a_keyword_keep_a_side_whole_and_a_bias_does_not_count(inputs, rows, options, expected):
    model = nn.Linear(inputs, 3).double()
    opt = kf.KFAC(model, **options)
    opt.step(loss_of(model, *data(rows, inputs)))
    opt.step(loss_of(model, *data(5, inputs)))
    assert widths(opt) == [(expected, 3)]


def wide_run(parts, wrap=lambda model: model, recorded=False):
    """Of 420 rows. Memory alone would give blocks of 600, and any of the parts alone would give 200."""
    torch.manual_seed(0)
    model, (x, y) = nn.Linear(1200, 3, bias=False).double(), data(420, 1200)
    wrapper = wrap(model)
    opt = kf.KFAC(wrapper, fisher="exact", subsample=1)
    closures = [loss_of(wrapper, x[part], y[part]) for part in parts]
    for part, closure in zip(parts, closures, strict=True) if recorded else ():
        with opt.record():
            (closure() * len(x[part]) / len(x)).backward()
    opt.step(None if recorded else closures)
    return widths(opt), opt.preconditioner.apply({"weight": torch.ones(3, 1200).double()})["weight"]


PARTS = [slice(0, 20), slice(20, 200), slice(200, 420)]


def assert_as_the_whole_batch(found):
    expected = wide_run([slice(None)])
    assert found[0] == expected[0] == [(300, 3)]
    assert error(found[1], expected[1]) < 1e-9


@pytest.mark.parametrize("recorded", [False, True])
def test_chunks_get_the_blocks_of_the_whole_batch(recorded):
    assert_as_the_whole_batch(wide_run(PARTS, recorded=recorded))


def work(folder, rank):
    store = dist.FileStore(str(folder / "store"), 2)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2, timeout=timedelta(seconds=30))
    torch.save(wide_run([PARTS[:2], PARTS[2:]][rank], nn.parallel.DistributedDataParallel), folder / f"{rank}.pt")
    dist.destroy_process_group()


@pytest.mark.skipif(sys.platform != "linux", reason="the ranks are forked, and meet on the interface lo")
def test_unequal_ranks_get_the_blocks_of_the_whole_batch(tmp_path):
    python(__file__, tmp_path)
    for rank in range(2):
        assert_as_the_whole_batch(torch.load(tmp_path / f"{rank}.pt", weights_only=True))


def test_a_warm_start_counts_the_rows_of_one_batch():
    model = nn.Linear(600, 3, bias=False).double()
    opt = kf.KFAC(model)
    opt.warm_start([loss_of(model, *data(300, 600)) for _ in range(3)])
    assert widths(opt) == [(300, 3)]


def test_a_skipped_first_step_does_not_choose_the_blocks():
    model, (x, y) = nn.Linear(600, 3, bias=False).double(), data(300, 600)
    opt = kf.KFAC(model)
    with pytest.warns(RuntimeWarning, match="skipped"):
        opt.step(loss_of(model, x[:5] * torch.nan, y[:5]))
    opt.step(loss_of(model, x, y))
    assert widths(opt) == [(300, 3)]


@pytest.mark.parametrize("method", [method for method in METHODS if accepts(method, "max_width")])
def test_split_sides_resume_bit_for_bit(method):
    make = partial(oracles.mlp, 4, 263, 4)
    unbroken = Run(method, make, exact=False, max_width=100 if method not in DEFAULTS else 5120).train(range(3))
    resumed = Run(method, make, exact=False).load(through_a_file(unbroken.state()))
    assert any(block.rule.block_widths for block in resumed.optimizer.preconditioner.blocks)
    assert_identical(resumed.train(range(3, 6)).state(), unbroken.train(range(3, 6)).state())


class Own(kf.Cholesky):
    pass


class OwnRule(kf.Kronecker):
    pass


class InBlocks(kf.MomentFactor):
    takes_blocks = True

    def invert(self, moment, damping):
        return torch.linalg.inv(moment + damping * torch.eye(moment.shape[-1]).to(moment))


@pytest.mark.parametrize(
    ("changes", "shape"),
    [
        ({"inputs": Own()}, (1, 301, 301)),
        ({"rule": OwnRule()}, (1, 301, 301)),
        ({"inputs": Own(), "max_width": 300}, (1, 301, 1)),
        ({"inputs": InBlocks()}, (1, 301, 151)),
    ],
)
def test_a_user_s_part_gets_blocks_only_if_it_asks(changes, shape):
    model = nn.Linear(300, 3).double()
    opt = kf.KFAC(model).replace(**changes)
    opt.step(loss_of(model, *data(8, 300)))
    assert next(iter(opt.preconditioner.blocks)).rule.inverses["inputs"].shape == shape


@pytest.mark.parametrize("method", [*DEFAULTS, "kfac-paper", "shampoo", "soap", "kl-shampoo", "foof"])
def test_factors_that_cannot_fit_are_refused_before_they_are_made(method, monkeypatch):
    run = Run(method, partial(oracles.mlp, 4, 250, 4), exact=False)
    before = run.state()
    monkeypatch.setattr(memory, "free_bytes", lambda device: 2**20)
    with monkeypatch.context() as patch:
        patch.setattr(Rows, "gram", None)
        with pytest.raises(MemoryError, match=r"need about 0\.00\d+ GiB.*max_width"):
            run.train([0])
    assert_identical(run.state(), before)
    assert not Run(method, partial(oracles.mlp, 4, 250, 4), max_width=50).train([0]).optimizer.diagnostics["skipped"]


def test_a_terabyte_of_factors_is_refused():
    model = nn.Linear(500_000, 1)
    with pytest.raises(MemoryError, match="max_width"):
        kf.KFAC.paper(model, max_width=10**6).step(lambda: model(torch.ones(1, 500_000)).square().sum())


def test_comparisons_see_the_diagonal_blocks():
    model, (x, y) = oracles.mlp(6, 7, 3).double(), data(30, 6)
    names = ("kfac", "ekfac", "kbfgs", "soap", "kl-shampoo")
    methods = {name: partial(build, name, max_width=5) for name in names}
    report = ka.compare(model, loss_of(model, x, y), methods, damping=0.1)
    row = report.tables["factors"].where(method="kfac", side="A").rows[0]
    a = oracles.second_moment(oracles.with_ones(x))
    assert row["factor"] == pytest.approx(float((in_blocks(a, 4) - a).norm() / a.norm()))


def test_a_preconditioner_can_take_the_widths_of_another():
    model, (x, y) = nn.Linear(300, 3).double(), data(400, 300)
    first, second = (kf.Preconditioner(model, kf.ESTIMATORS["kfac"]()) for _ in range(2))
    first.update(loss_of(model, x[:8], y[:8]))
    second.blocks.copy_widths(first.blocks)
    second.update(loss_of(model, x, y))
    assert next(iter(second.blocks)).rule.moments["inputs"].shape == (1, 301, 151)


if __name__ == "__main__":
    context = multiprocessing.get_context("fork")
    ranks = [context.Process(target=work, args=(Path(sys.argv[1]), rank)) for rank in range(2)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join()
    sys.exit(any(process.exitcode for process in ranks))
