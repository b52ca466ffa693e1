"""What a product with an exact curvature matrix costs, in gradient times."""

import pytest
import torch
from workloads import Workload

import kfac_family as kf

OPERATORS = [kf.ggn, kf.hessian, kf.fisher, kf.empirical_fisher]


@pytest.mark.parametrize("problem", ["mnist-autoencoder", "mnist-cnn", "shakespeare-lstm", "tiny"])
@pytest.mark.parametrize("operator", OPERATORS, ids=lambda operator: operator.__name__)
def test_product(operator, problem, device, ratio):
    workload = Workload.of(problem, device)
    matrix = operator(workload.model, workload.closure())
    vector = torch.randn(matrix.shape[0], device=device)
    matrix @ vector
    target = 1.3 if (operator, problem) == (kf.ggn, "mnist-autoencoder") else None
    ratio(lambda: matrix @ vector, workload.gradient, rounds=15 if target else 5, target=target)
