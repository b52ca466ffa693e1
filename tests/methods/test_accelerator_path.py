"""What makes a step cheap on an accelerator: one wait by the host, and calls that do not grow with depth."""

import copy
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import kfac_family as kf
from kfac_family.core import vectors
from kfac_family.curvature.estimation import stacks
from kfac_layers import rows
from oracles import error

METHODS = [kf.KFAC, kf.KBFGS, kf.KBFGSL]


class Repeating(nn.Module):
    """Every kind of layer that stacks, each several times."""

    def __init__(self, depth=3):
        super().__init__()
        self.embedding = nn.Embedding(7, 4)
        self.convolutions = nn.ModuleList(nn.Conv1d(4, 4, 3, padding=1, groups=2) for _ in range(depth))
        self.lstm = nn.LSTM(4, 4, depth, batch_first=True)
        self.dense = nn.ModuleList(nn.Sequential(nn.LayerNorm(4), nn.Linear(4, 4), nn.Tanh()) for _ in range(depth))
        self.gains = nn.ParameterList(torch.ones(4) for _ in range(depth))
        self.head = nn.Linear(4, 7)

    def forward(self, tokens):
        states = self.embedding(tokens)
        for convolution in self.convolutions:
            states = states + convolution(states.mT).mT.tanh()
        states = states + self.lstm(states)[0]
        for layer, gain in zip(self.dense, self.gains, strict=True):
            states = states + gain * layer(states)
        return self.head(states)


def predicting(model, device="cpu"):
    tokens = torch.randint(7, (12, 6), generator=torch.Generator().manual_seed(0)).to(device)
    return lambda: F.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())


def chain(depth, device="cpu"):
    model = nn.Sequential(*(layer for _ in range(depth) for layer in (nn.Linear(6, 6), nn.Tanh()))).to(device)
    x, y = torch.randn(2, 16, 6, device=device)
    return model, lambda: F.mse_loss(model(x), y)


class HostReads(TorchFunctionMode):
    count = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.count += getattr(func, "__name__", "") in {"item", "tolist", "__bool__", "__float__", "__int__", "nonzero"}
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("method", METHODS)
def test_host_reads_once_in_every_step(method):
    model, closure = chain(3)
    opt, counts = method(model, statistics=4, inverses=8), []
    for _ in range(17):
        with HostReads() as reads:
            opt.step(closure)
        counts.append(reads.count)
    assert counts[1:] == [1] * 16  # the first plans the blocks, with tensors that stay on the host


@pytest.mark.cuda
@pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")
@pytest.mark.parametrize("method", METHODS)
def test_cuda_itself_counts_one_wait_in_every_step(method):
    model = Repeating().cuda()
    opt, closure = method(model, statistics=2, inverses=4), predicting(model, "cuda")
    opt.step(closure)  # it copies a few constants to the device
    for _ in range(8):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                opt.step(closure)
            finally:
                torch.cuda.set_sync_debug_mode("default")
        waits = [f"{each.filename}:{each.lineno}" for each in caught if "called a synchronizing" in str(each.message)]
        assert len(waits) == 1, waits


class Kernels(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.count += not (func.is_view or "empty" in func.__name__ or "_unsafe_view" in func.__name__)
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("method", [*METHODS, kf.EKFAC])
def test_a_step_that_measures_nothing_adds_no_kernel_for_a_layer(method, device):
    def added_to_the_gradient(depth):
        model, closure = chain(depth, device)
        opt = method(model, statistics=100, inverses=100)
        for _ in range(2):
            opt.step(closure)
        with Kernels() as step:
            opt.step(closure)
        model.zero_grad()
        with Kernels() as gradient:
            closure().backward()
        return step.count - gradient.count

    assert added_to_the_gradient(12) == added_to_the_gradient(3)


@pytest.mark.parametrize(
    "method",
    [*METHODS, kf.KBFGS.paper, kf.KBFGSL.paper, kf.KFAC.paper, kf.EKFAC, kf.Shampoo, kf.Muon, kf.KLShampoo, kf.FOOF],
)
def test_stacked_blocks_take_the_steps_of_single_ones(method, device, monkeypatch):
    def trained(model):
        model.dense[1][1].bias.requires_grad_(False)
        decayed = list(model.dense[0].parameters())
        others = [p for p in model.parameters() if all(p is not q for q in decayed)]
        opt = method(model, params=[{"params": decayed, "weight_decay": 0.1}, {"params": others}])
        for _ in range(5):
            opt.step(predicting(model, device))
        heights = [len(stack.blocks) for stack in stacks.stacks(opt.preconditioner.blocks, device.type == "cpu")]
        return nn.utils.parameters_to_vector(model.parameters()).detach(), max(heights)

    model = Repeating().to(device, torch.float64)
    start = nn.utils.parameters_to_vector(model.parameters()).detach()
    together, height = trained(copy.deepcopy(model))
    for name in ("CPU_ELEMENTS", "ACCELERATOR_ELEMENTS"):
        monkeypatch.setattr(stacks, name, 0)
    alone, one = trained(model)
    assert (height >= 3, one) == (True, 1)
    assert error(together - start, alone - start) < (1e-5 if method is kf.Shampoo else 1e-9)


def test_stacked_soap_takes_the_steps_of_single_blocks(device, monkeypatch):
    """Its gradients have full rank. Otherwise rounding would choose the basis of the null space."""

    def trained():
        torch.manual_seed(0)
        model = nn.Sequential(*(layer for _ in range(4) for layer in (nn.Linear(5, 5), nn.Tanh())))
        opt = kf.SOAP(model.to(device, torch.float64), lr=0.05, inverses=2)
        for index, (x, y) in enumerate(torch.randn(12, 2, 16, 5).to(device, torch.float64)):
            model[2].requires_grad_(index not in (3, 4))
            opt.step(lambda x=x, y=y: F.mse_loss(model(x), y))
        heights = [len(stack.blocks) for stack in stacks.stacks(opt.preconditioner.blocks, device.type == "cpu")]
        return nn.utils.parameters_to_vector(model.parameters()).detach(), max(heights)

    together, height = trained()
    for name in ("CPU_ELEMENTS", "ACCELERATOR_ELEMENTS"):
        monkeypatch.setattr(stacks, name, 0)
    alone, one = trained()
    assert (height, one) == (3, 1)
    assert error(together, alone) < 1e-7


def test_a_factor_from_another_package_sees_one_block_at_a_time():
    class Scalar(kf.Cholesky):
        def invert(self, moment, damping):
            assert len(moment) == 1
            return super().invert(moment, damping)

    model, _ = chain(3)
    reference = copy.deepcopy(model)
    x, y = torch.randn(2, 16, 6)
    for each, factor in ((model, Scalar()), (reference, kf.Cholesky())):
        opt = kf.SecondOrder(each, kf.Estimator(kf.Fisher(), kf.Kronecker(factor)), lr=0.1, damping=0.1)
        opt.step(lambda each=each: F.mse_loss(each(x), y))
    torch.testing.assert_close(model.state_dict(), reference.state_dict())


def test_each_tensor_gets_its_own_factor(device):
    vector = {
        name: torch.randn(shape, device=device) for name, shape in zip("abcd", [(2, 3), (), (2, 3), (4,)], strict=True)
    }
    factors = torch.tensor([2.0, 3.0, 5.0, 7.0], device=device)
    expected = {name: tensor * factor for (name, tensor), factor in zip(vector.items(), factors, strict=True)}
    torch.testing.assert_close(vectors.scaled_each(vector, factors), expected)


@pytest.mark.parametrize("method", [kf.KFAC, kf.EKFAC, kf.KBFGS])
def test_layers_that_read_one_input_share_its_second_moment(method, device, monkeypatch):
    layers = nn.ModuleList(
        [nn.Linear(5, 2), nn.Linear(5, 3), nn.Linear(5, 4), nn.Linear(5, 2, bias=False), nn.Linear(5, 2)]
    )
    x, y = torch.randn(9, 5, device=device), torch.randn(9, 13, device=device)
    inputs, widths = [x, x, x, x, x + 1], []
    monkeypatch.setattr(rows, "gram", lambda each: widths.append(each.shape[-1]) or each.mT @ each)
    opt = method(layers.to(device))
    opt.step(lambda: F.mse_loss(torch.cat([layer(a) for layer, a in zip(layers, inputs, strict=True)], dim=1), y))
    assert widths.count(6) == 2
    for block, layer, a in zip(opt.preconditioner.blocks, layers, inputs, strict=True):
        a = a if layer.bias is None else F.pad(a, (0, 1), value=1.0)
        torch.testing.assert_close(block.rule.moments["inputs"][0], a.T @ a / 9)


def test_layers_with_only_a_bias_to_train_keep_their_own_mean():
    body, head = nn.Linear(4, 3), nn.Linear(3, 3)
    model, x = nn.ModuleList([body, head]), torch.randn(8, 20, 4)
    for layer in model:
        layer.weight.requires_grad_(False)
    opt = kf.KFAC(model)
    opt.step(lambda: F.mse_loss(head(body(x).mean(1)), torch.ones(8, 3)))
    assert [float(block.rule.moments["inputs"]) for block in opt.preconditioner.blocks] == [1, 1]


def test_a_block_that_sits_out_keeps_no_stack_alive():
    layers, x = nn.ModuleList(nn.Linear(6, 6) for _ in range(8)), torch.randn(16, 6)
    opt = kf.KFAC(layers)
    for used in range(8, 0, -1):
        opt.step(lambda used=used: F.mse_loss(sum(layer(x) for layer in layers[:used]), x))
    inverses = [tensor for block in opt.preconditioner.blocks for tensor in block.rule.inverses.values()]
    assert [tensor.untyped_storage().nbytes() for tensor in inverses] == [tensor.nbytes for tensor in inverses]
