"""What exact matrices and a whole comparison cost."""

import pytest
import torch
import torch.nn.functional as F
from workloads import Workload, mlp, problem_named

import kfac_analysis as ka
import kfac_family as kf
from kfac_family.core.vectors import flatten, unflatten


@pytest.mark.parametrize("vectorize", [False, True])
def test_dense_hessian_of_5000_parameters(vectorize, device, ratio):
    torch.manual_seed(0)
    model = mlp(40, 56, 40, 10).to(device)
    x, y = torch.randn(128, 40, device=device), torch.randint(10, (128,), device=device)
    named = dict(model.named_parameters())

    def loss(flat):
        return F.cross_entropy(torch.func.functional_call(model, unflatten(flat, named), x), y)

    ratio(
        lambda: kf.hessian(model, lambda: F.cross_entropy(model(x), y)).to_dense(),
        lambda: torch.autograd.functional.hessian(loss, flatten(named).detach(), vectorize=vectorize),
        rounds=1,
        memory=False,
        unit="of torch's time",
        target=0.5,
    )


@pytest.mark.parametrize(
    ("problem", "options"),
    [("small-lstm", {}), ("small-autoencoder", {}), ("mnist-autoencoder", {"methods": ["kfac"], "matrix_free": True})],
    ids=["small, dense", "2,008 parameters, dense", "autoencoder, matrix-free"],
)
def test_comparison(problem, options, device, ratio):
    def work():
        ka.compare_problem(problem_named(problem), devices=str(device), **options)

    workload = Workload.of(problem, device)
    workload.gradient()
    ratio(work, workload.gradient, rounds=1, memory=problem == "small-lstm")  # counting would double a long call


@pytest.mark.parametrize("problem", ["tiny", "wide"])
def test_tracked_step(problem, device, ratio):
    workloads = [Workload.of(problem, device) for _ in range(2)]
    tracked, plain = (kf.KBFGS(workload.model) for workload in workloads)
    steps = [
        lambda opt=opt, each=each: opt.step(each.closure())
        for opt, each in zip((tracked, plain), workloads, strict=True)
    ]
    with ka.Tracker(tracked):
        ratio(*steps, rounds=20, unit="untracked steps", average=True)


@pytest.mark.parametrize("width", [8, 80])
def test_study_of_50_steps(width, device, ratio):
    problem = ka.quadratic(inputs=width, outputs=width, examples=32 * width)
    train = problem.train.to(device, torch.float64)

    def plain():
        model = problem.model().to(device, torch.float64)
        opt = kf.KFAC(model)
        for _ in range(50):
            opt.step(lambda: problem.loss(model(train.inputs), train.targets))

    def work():
        ka.study({"quadratic": problem}, ["kfac"], steps=50, seeds=1, device=str(device))

    ratio(work, plain, rounds=1, unit="plain runs")
