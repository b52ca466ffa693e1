"""Two ranks with unequal shares of the data find the matrix of one process. The ranks run this file as a script."""

import multiprocessing
import sys
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import kfac_family as kf
from loops.test_distributed import python
from oracles import error

SHARES = [slice(0, 3), slice(3, 4)]


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.heads = nn.Conv1d(2, 3, 2), nn.ModuleList(nn.Linear(9, 3) for _ in range(3))

    def forward(self, x, head):
        return self.heads[head](self.body(x).tanh().flatten(1))


def matrices(share, wrap):
    """The second head is used in the last batch alone, and the third never."""
    torch.manual_seed(0)
    model = Branches().double()
    batches = [(torch.randn(n, 2, 4).double(), torch.randint(3, (n,)), int(n == 11)) for n in (6, 6, 3, 11)]
    wrapper = wrap(model)

    def loss(batch):
        return F.cross_entropy(wrapper(batch[0], batch[2]), batch[1])

    fits = [(fit, given) for fit in (kf.kfac, kf.ekfac) for given in (wrapper, model)]
    return [fit(given, iter(batches[share]), loss=loss).to_dense() for fit, given in fits]


def work(folder, rank):
    store = dist.FileStore(str(folder / "store"), 2)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2, timeout=timedelta(seconds=30))
    torch.save(matrices(SHARES[rank], nn.parallel.DistributedDataParallel), folder / f"{rank}.pt")
    dist.destroy_process_group()


@pytest.mark.skipif(sys.platform != "linux", reason="the ranks are forked, and meet on the interface lo")
def test_the_ranks_find_the_matrix_of_one_process(tmp_path):
    python(__file__, tmp_path)
    found = (torch.load(tmp_path / f"{rank}.pt", weights_only=True) for rank in range(2))
    for first, second, alone in zip(*found, matrices(slice(None), lambda model: model), strict=True):
        assert torch.equal(first, second)
        assert error(first, alone) < 1e-9


if __name__ == "__main__":
    context = multiprocessing.get_context("fork")
    ranks = [context.Process(target=work, args=(Path(sys.argv[1]), rank)) for rank in range(2)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join()
    sys.exit(any(process.exitcode for process in ranks))
