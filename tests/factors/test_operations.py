"""What a fitted matrix can do, against dense linear algebra."""

import io
from math import nan
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import kfac_family as kf
from factors.cases import STORED, mixed, positions
from oracles import TOLERANCE, classification, cross_entropy, damped, error, flatten

DAMPING = 0.1


@pytest.fixture(params=[kf.kfac, kf.ekfac])
def fit(request):
    return request.param


@pytest.fixture
def matrix(fit, device):
    model, batches, loss = mixed(device)
    return fit(model, batches, loss=loss)


@pytest.mark.parametrize("max_width", [100, 4, 1])
@pytest.mark.parametrize("dtype", TOLERANCE)
def test_every_operation_is_that_of_the_dense_matrix(fit, device, dtype, max_width):
    model, batches, loss = mixed(device, dtype)
    matrix = fit(model, batches, loss=loss, max_width=max_width)
    dense, columns = matrix.to_dense().double(), torch.randn(matrix.shape[0], 3, device=device).double()
    values, basis = torch.linalg.eigh(damped(dense, DAMPING))
    named = {name: torch.randn_like(each) for name, each in model.named_parameters() if each.requires_grad}
    inverse = matrix.inverse(DAMPING)
    for found, expected in [
        (dense.T, dense),
        (matrix @ columns, dense @ columns),
        (matrix @ columns[:, 1], dense @ columns[:, 1]),
        (flatten(matrix.times(named).values()), dense @ flatten(named.values()).double()),
        (torch.from_numpy(matrix.to_scipy() @ columns.cpu().numpy()), dense @ columns),
        (inverse @ columns, torch.linalg.solve(damped(dense, DAMPING), columns)),
        (inverse.diagonal(), damped(dense, DAMPING).inverse().diagonal()),
        (inverse.inverse().to_dense(), damped(dense, DAMPING)),
        (matrix.power(-0.5, DAMPING).to_dense(), basis * values**-0.5 @ basis.T),
        (matrix.power(2).to_dense(), dense @ dense),
        (matrix.logdet(DAMPING), values.log().sum()),
        (matrix.trace(), dense.trace()),
        (matrix.diagonal(), dense.diagonal()),
        ((3 * matrix * 2).to_dense(), 6 * dense),
        ((np.int64(3) * matrix).logdet(DAMPING), damped(3 * dense, DAMPING).logdet()),
        ((torch.tensor(3.0) * inverse).trace(), 3 * values.reciprocal().sum()),
    ]:
        assert found.dtype == dtype or found.shape == dense.shape
        assert error(found, expected) < TOLERANCE[dtype]


def test_the_blocks_hold_the_factors_of_the_dense_matrix(device):
    model, batches, loss = mixed(device)
    matrix = 2 * kf.kfac(model, batches, loss=loss)
    expected = torch.zeros_like(dense := matrix.to_dense())
    for block in matrix.blocks.values():
        for index, *factors in zip(positions(matrix, block).flatten(1), block.G, block.A, strict=True):
            g, a = (each.flatten().diag() if each.shape[1] == 1 else each.contiguous() for each in factors)
            expected[index[:, None], index] = torch.kron(g, a)
    assert error(dense, expected) < 1e-14


def test_blocks_are_listed_once_in_forward_order_and_found_by_any_name(matrix):
    assert list(matrix.blocks) == [
        *("embedding.weight", "conv.weight", "norm.weight", "rnn.weight_ih_l0", "rnn.weight_hh_l0"),
        *("attention.in_proj_weight[0]", "attention.in_proj_weight[1]", "attention.out_proj.weight"),
        *("shift", "mixer", "head.weight", "unused.weight", "unused.bias"),
    ]
    assert matrix.blocks["head.bias"] is matrix.blocks["head.weight"]
    assert matrix.blocks["attention.in_proj_bias[1]"] is matrix.blocks["attention.in_proj_weight[1]"]
    assert "frozen.weight" not in matrix.blocks
    with pytest.raises(KeyError, match=r"in_proj_weight\[0\]"):
        matrix.blocks["attention.in_proj_weight"]
    for shown in ("A diagonal 7, G dense 4", "conv, 2 groups", "noisy estimate", "(zero: "):
        assert shown in repr(matrix)


def test_samples_have_the_inverse_as_their_covariance(fit, device):
    model, x, y = classification(widths=(2, 2, 2), device=device)
    matrix = fit(model, cross_entropy(model, x, y))
    state = torch.get_rng_state()
    rows, again = (matrix.sample(40_000, DAMPING, torch.Generator().manual_seed(1)) for _ in range(2))
    assert torch.equal(rows, again)
    assert torch.equal(torch.get_rng_state(), state)
    assert error(rows.T @ rows / len(rows), damped(matrix.to_dense(), DAMPING).inverse()) < 0.03
    assert matrix.sample(1, DAMPING).shape == (1, 12)


def test_the_log_determinant_is_differentiable_in_the_damping(matrix):
    damping = torch.tensor(DAMPING, dtype=torch.float64, requires_grad=True)
    matrix.logdet(damping).backward()
    assert error(damping.grad, damped(matrix.to_dense(), DAMPING).inverse().trace()) < 1e-10


def test_products_are_differentiable_in_the_vector(matrix):
    vector = torch.randn(matrix.shape[0], requires_grad=True)
    (slope,) = torch.autograd.grad(
        vector.to(matrix.device, matrix.dtype) @ (matrix @ vector) / 2, vector, create_graph=True
    )
    dense = matrix.to_dense()
    assert error(slope, dense @ vector.to(dense)) < 1e-6
    assert error(torch.autograd.grad(slope.sum(), vector)[0], dense.sum(0)) < 1e-6


def test_a_gradient_that_would_be_lost_is_refused(matrix):
    for operation in (matrix.inverse, matrix.__mul__):
        with pytest.raises(ValueError, match="no gradient"):
            operation(torch.ones((), requires_grad=True))


def test_each_factor_is_decomposed_once_and_only_on_demand():
    model, x, y = classification()
    with mock.patch("torch.linalg.eigh", wraps=torch.linalg.eigh) as eigh:
        matrix = kf.kfac(model, cross_entropy(model, x, y))
        matrix.to_dense(), matrix.trace(), matrix.state_dict(), repr(2 * matrix)
        assert eigh.call_count == 0
        (2 * matrix).logdet(1.0), matrix.inverse(0.1), (3 * matrix).sample(2, 0.2), matrix.to("cpu").logdet(1.0)
        assert eigh.call_count == 4


def test_a_decomposition_that_fails_in_float32_is_repeated_in_float64():
    model, x, y = classification(dtype=torch.float32)
    matrix, eigh = kf.kfac(model, cross_entropy(model, x, y)), torch.linalg.eigh

    def failing(moment):
        if moment.dtype == torch.float32:
            raise torch.linalg.LinAlgError
        return eigh(moment)

    with mock.patch("torch.linalg.eigh", failing):
        assert error(matrix.inverse(DAMPING).to_dense(), damped(matrix.to_dense(), DAMPING).inverse()) < 1e-5


@pytest.mark.parametrize("dtype", TOLERANCE)
def test_no_damping_is_needed_unless_the_matrix_is_singular(fit, device, dtype):
    model, x = nn.Linear(3, 2).to(device, dtype), torch.randn(20, 3).to(device, dtype)
    regular = fit(model, lambda: F.mse_loss(model(x), x[:, :2]))
    assert error(regular.inverse().to_dense(), regular.to_dense().inverse()) < TOLERANCE[dtype]
    for singular in (
        fit(model, lambda: F.mse_loss(model(x[:3]), x[:3, :2])),
        fit(model, lambda: F.cross_entropy(model(x), x[:, :2].argmax(1))),
    ):
        for operation in (singular.inverse, singular.logdet, lambda each=singular: each.sample(1)):
            with pytest.raises(ValueError, match="block of weight is singular"):
                operation()


def test_bad_arguments_are_refused(matrix):
    for bad in (-1.0, nan, torch.tensor(-1.0)):
        for operation in (matrix.inverse, matrix.logdet, matrix.__mul__, lambda damping: matrix.sample(1, damping)):
            with pytest.raises(ValueError, match="must lie in"):
                operation(bad)
    with pytest.raises(ValueError, match="exponent"):
        matrix.power(nan, 1.0)
    with pytest.raises(TypeError, match="must be a number"):
        matrix * torch.ones(matrix.shape[0])
    with pytest.raises(ValueError, match="Expected shape"):
        matrix @ torch.ones(3)
    with pytest.raises(MemoryError, match="GiB"):
        matrix.to_dense(max_bytes=100)
    with pytest.raises(ValueError, match="float32 or float64"):
        matrix.to(torch.float16)


def test_moving_and_autocast_keep_the_matrix(matrix):
    expected = matrix.inverse(DAMPING).to_dense()
    moved = matrix.to("cpu", torch.float32)
    with torch.autocast("cpu", torch.bfloat16):
        found = moved.inverse(DAMPING).to_dense()
    assert (found.dtype, found.device.type) == (torch.float32, "cpu")
    assert error(found, expected) < 1e-5
    assert error(moved.to(expected).inverse(DAMPING).to_dense(), expected) < 1e-5


def test_the_state_loads_without_pickle_model_or_data(matrix):
    for each in (matrix, 3 * matrix, matrix.inverse(DAMPING)):
        torch.save(each.state_dict(), file := io.BytesIO())
        loaded = kf.KroneckerOperator.from_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
        assert error(loaded.to_dense(), each.to_dense()) < 1e-14
        assert repr(loaded) == repr(each)


@pytest.mark.parametrize("name", ["kfac", "ekfac"])
def test_the_stored_file_of_version_1_opens(name, device):
    state, vector, product = torch.load(STORED / "version-1.pt", device, weights_only=True)[name]
    matrix = kf.KroneckerOperator.from_state_dict(state)
    assert error(matrix @ vector, product) < 1e-12
    assert error(matrix.inverse(DAMPING) @ (product + DAMPING * vector), vector) < 1e-10


def test_other_and_damaged_states_are_refused(matrix):
    state = matrix.state_dict()
    first, *others = state["blocks"]
    for bad, message in [
        (nn.Linear(2, 2).state_dict(), "not the state_dict"),
        (state | {"version": 2}, "version 2"),
        (state | {"blocks": others}, "do not cover"),
        (state | {"blocks": [first | {"A": first["G"]}, *others]}, "A of embedding.weight has shape"),
        (state | {"blocks": [{}]}, "damaged"),
    ]:
        with pytest.raises(kf.CheckpointError, match=message):
            kf.KroneckerOperator.from_state_dict(bad)
