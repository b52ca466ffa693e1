"""Cases that run on several ranks and, as their oracle, in one process: `python -m loops.ranks FOLDER SIZE...`."""

import math
import multiprocessing
import sys
import warnings
from contextlib import contextmanager, nullcontext
from datetime import timedelta
from functools import partial
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import kfac_family as kf
from loops.harness import METHODS, Mixed, batch, build, mlp, needs_closure, noisy, seeded, through_a_file, weights
from methods.woodbury import woodbury

SHARES = {1: [12], 2: [5, 7], 3: [2, 6, 4]}
STEPS = range(3)


class Team:
    """One rank's view of a run. With one process there is no wrapper, and its share is the whole batch."""

    def __init__(self, method, make=mlp, bare=False, wrapping=None, **options):
        self.size, self.rank = (dist.get_world_size(), dist.get_rank()) if dist.is_initialized() else (1, 0)
        self.module = seeded(make)
        self.model = DistributedDataParallel(self.module, **wrapping or {}) if self.size > 1 else self.module
        self.optimizer = build(method, self.module if bare else self.model, **options)
        self.losses = []

    def share(self, index, shares=SHARES):
        return [tensor.split(shares[self.size])[self.rank] for tensor in batch(index, 12)]

    def closure(self, x, y, **options):
        return lambda: F.cross_entropy(self.model(x), y, **options)

    def step(self, closure, **options):
        self.losses.append(float(self.optimizer.step(closure, **options)))

    def train(self, indices=STEPS):
        for index in indices:
            self.step(self.closure(*self.share(index)))
        return self

    def chunks(self, index):
        """Each rank has another number of them."""
        parts = (tensor.tensor_split(self.rank + 1 if self.size > 1 else 1) for tensor in self.share(index))
        return list(zip(*parts, strict=True))

    def result(self):
        return {"weights": weights(self.module), "losses": self.losses, "state": self.optimizer.state_dict()}


def unequal_shares(method):
    return Team(method).train()


def chunks_on_the_bare_module(method):
    team = Team(method, bare=True, wrapping={"gradient_as_bucket_view": True})
    for index in STEPS:
        team.step([team.closure(x, y) for x, y in team.chunks(index)][::-1])
    return team


def summed_loss_and_an_empty_share(method):
    team = Team(method)
    for index, reduction in enumerate(["mean", "sum"]):
        team.step(team.closure(*team.share(index, {1: [12], 2: [0, 12], 3: [5, 0, 7]}), reduction=reduction))
    return team


def hand_written_means(method):
    """Over equal shares, and then in so many chunks that their description takes a second message."""
    team = Team(method)

    def loss(x, y):
        return team.closure(x, y, reduction="sum")() / len(x)

    x, y = team.share(0, {1: [12], 2: [6, 6], 3: [4, 4, 4]})
    team.step(partial(loss, x, y))
    x, y = team.share(1, {1: [12], 2: [11, 1], 3: [1, 10, 1]})
    team.step([partial(loss, *each) for each in zip(x.split(1), y.split(1), strict=True)])
    x, y = team.share(2)
    team.step(lambda: kf.as_sum(team.closure(x, y)() * len(x) / 12))
    return team


def recorded_weights_of_the_users_own(method):
    """Every rank has the same batch and a factor of its own, whose mean is 1."""
    team = Team(method)
    with team.optimizer.record():
        (2 * (team.rank + 1) / (team.size + 1) * team.closure(*batch(0))()).backward()
    team.optimizer.step()
    return team


def recorded_accumulation(method):
    team = Team(method, bare=True)
    for index in STEPS:
        team.optimizer.zero_grad()
        parts = team.chunks(index)
        total = sum(len(x) for x, _ in parts)
        for x, y in parts:
            closure = partial(lambda loss, weight: weight * loss(), team.closure(x, y), len(x) / total)
            with nullcontext() if x is parts[-1][0] else team.model.no_sync(), team.optimizer.record(closure):
                closure().backward()
        team.optimizer.step()
    return team


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.common, self.rare = mlp(), mlp()[2:]

    def forward(self, x, rare):
        outputs = self.common(x)
        return outputs.index_add(0, rare.nonzero()[:, 0], self.rare(x[rare])) if rare.any() else outputs


def a_branch_on_one_rank(method):
    team = Team(method, Branches, wrapping={"find_unused_parameters": True})
    for index in range(4):
        rare = (torch.arange(12) >= (12 if index == 2 else 8)).split(SHARES[team.size])[team.rank]
        x, y = team.share(index)
        team.step(lambda x=x, y=y, rare=rare: F.cross_entropy(team.model(x, rare), y))
    return team


class WithItsLoss(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = mlp()

    def forward(self, x, y):
        return (outputs := self.net(x)), F.cross_entropy(outputs, y)


def a_loss_inside_the_wrapper(method):
    team = Team(method, WithItsLoss, wrapping={"find_unused_parameters": True})
    team.step(lambda: team.model(*team.share(0))[1])
    return team


class WithItsLoop(WithItsLoss):
    def forward(self, loop):
        loop()


def recorded_inside_the_wrapper(method):
    """As under Lightning's manual optimization, which readies the reducer itself."""
    team = Team(method, WithItsLoop, bare=True)
    x, y = team.share(0)

    def loop():
        with team.optimizer.record():
            loss = F.cross_entropy(team.module.net(x), y)
            if team.size > 1:
                team.model.reducer.prepare_for_backward([])
            loss.backward()
        team.optimizer.step()

    team.model(loop)
    return team


def a_nan_on_one_rank(method):
    team = Team(method).train([0])
    x, y = team.share(1)
    last = team.rank == team.size - 1
    with warnings.catch_warnings(record=True, action="always") as caught:
        team.optimizer.step(team.closure(x * math.nan if last else x, y))
        team.optimizer.step(lambda: team.closure(x, y)() + (math.inf if last else 0))
    assert sum("skipped" in str(warning.message) for warning in caught) == 2
    return team.train([2])


def a_warm_start_and_a_resume(method):
    team, resumed = Team(method, bare=True), Team(method)
    team.optimizer.warm_start([team.closure(*team.share(index)) for index in (10, 11)])
    resumed.module.load_state_dict(team.train([0]).module.state_dict())
    resumed.optimizer.load_state_dict(through_a_file(team.optimizer.state_dict()))
    return resumed.train([1, 2])


def curvature_on_a_subsample(method):
    team = Team(method)
    for index in STEPS:
        team.step(team.closure(*team.share(index)), curvature=team.closure(*team.share(index + 10)))
    return team


def a_solver_on_the_jacobian(method):
    team = Team(method)
    team.optimizer = woodbury(team.model)
    team.step([team.closure(x, y) for x, y in team.chunks(0)])
    team.step(team.closure(*team.share(1, {1: [12], 2: [0, 12], 3: [5, 0, 7]})))
    team.step(team.closure(*team.share(2)), curvature=team.closure(*team.share(3)))
    return team


def sampled_with_every_kind_of_block(method):
    return Team(method, Mixed, exact=False).train(range(2))


EXACT = {
    case.__name__: (case, methods)
    for case, methods in [
        (unequal_shares, METHODS),
        (chunks_on_the_bare_module, METHODS),
        (summed_loss_and_an_empty_share, METHODS),
        (recorded_accumulation, METHODS),
        (hand_written_means, ["kfac", "kfac-paper"]),
        (recorded_weights_of_the_users_own, ["kfac-paper", "kfac"]),
        (a_branch_on_one_rank, METHODS),
        (a_nan_on_one_rank, METHODS),
        (a_warm_start_and_a_resume, METHODS),
        (a_loss_inside_the_wrapper, ["kfac", "newton-cg"]),
        (recorded_inside_the_wrapper, ["kfac", "kfac-paper"]),
        (curvature_on_a_subsample, ["newton-cg", "newton-cg-paper"]),
        (a_solver_on_the_jacobian, ["newton-cg-paper"]),
    ]
}
CASES = EXACT | {"sampled": (sampled_with_every_kind_of_block, METHODS)}


def pairs(size):
    """The cases and methods for a world size. To save time, the two sizes take turns at all but the first case."""
    return [
        (case, method)
        for row, (case, (_, methods)) in enumerate(CASES.items())
        for column, method in enumerate(methods)
        if row == 0 or (row + column + size) % 2
    ]


def refusals():
    from torch.distributed.fsdp import fully_shard

    def warm_start_without_the_wrapper():
        team = Team("kfac", bare=True)
        team.optimizer.warm_start(lambda: F.cross_entropy(team.module(batch(0)[0]), batch(0)[1]))
        team.train()

    def a_constant_that_could_be_the_count():
        team = Team("kfac")
        team.step(lambda: 0.125 * team.closure(*batch(team.rank), reduction="sum")())

    messages = []
    for attempt in (
        lambda: kf.KFAC(fully_shard(mlp(), mesh=dist.device_mesh.init_device_mesh("cpu", (dist.get_world_size(),)))),
        lambda: Team("kfac", wrapping={"static_graph": True}),
        warm_start_without_the_wrapper,
        a_constant_that_could_be_the_count,
    ):
        try:
            attempt()
        except ValueError as error:
            messages.append(str(error))
    return messages


def running_statistics():
    """Those that each forward pass of the real kind starts from."""
    method = next(name for name in METHODS if needs_closure(name))
    team, seen = Team(method, noisy), {}
    norm = team.module[1]

    def note(module, inputs):
        seen.setdefault(team.optimizer.recipe.steps, norm.running_mean.clone())

    norm.register_forward_pre_hook(note)
    team.train()
    return seen


WIDTHS = (4, 9, 8, 7, 6, 5, 4)


@contextmanager
def counting():
    """The bytes of each collective call of the optimizer's own, and the widths that this rank factorises."""
    with (
        mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as reduce,
        mock.patch.object(dist, "all_gather_object", wraps=dist.all_gather_object) as gather,
        mock.patch.object(torch.linalg, "cholesky_ex", wraps=torch.linalg.cholesky_ex) as factorise,
    ):
        yield (counts := {})
    counts["reduced"] = [call.args[0].nbytes for call in reduce.call_args_list]
    counts["gathered"] = gather.call_count
    counts["factorised"] = [call.args[0].shape[-1] for call in factorise.call_args_list]


def traffic():
    def make():
        return nn.Sequential(*map(nn.Linear, WIDTHS, WIDTHS[1:]))

    found = {}
    for method, options in {
        "kfac-paper": {"statistics": 2, "inverses": 4},
        "kbfgs-paper": {},
        "shampoo": {"inverses": 2},
        "newton-cg-paper": {"tolerance": 0.0, "damping": 1.0, "line_search": False},
    }.items():
        team = Team(method, make, **options).train([0])
        for index in range(1, 5):
            with counting() as found[method, index]:
                team.train([index])
    return found


def work(folder, size, rank):
    store = dist.FileStore(str(folder / f"store-{size}"), size)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=timedelta(seconds=30))
    results = {job.__name__: job() for job in (traffic, running_statistics, refusals)}
    results |= {(case, method): CASES[case][0](method).result() for case, method in pairs(size)}
    torch.save(results, folder / f"{size}-{rank}.pt")
    dist.destroy_process_group()


def main(folder, *sizes):
    import torch.distributed.fsdp  # noqa: F401  (once, before forking)

    for size in map(int, sizes):
        context = multiprocessing.get_context("fork")
        ranks = [context.Process(target=work, args=(Path(folder), size, rank)) for rank in range(size)]
        for process in ranks:
            process.start()
        for process in ranks:
            process.join()
        if any(process.exitcode for process in ranks):
            sys.exit(1)


if __name__ == "__main__":
    main(*sys.argv[1:])
