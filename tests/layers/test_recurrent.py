import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils.rnn import pack_sequence
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from kfac_layers import Recorder
from layers.checks import (
    both_precisions,
    check_rows,
    close,
    products,
    record,
    scalar_of,
    tensors_in,
    trainable,
)
from layers.geometries import CELLS, MODULES, recurrent_modules

pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections")


def place(module, device, dtype=torch.float32):
    if device.type == "cuda":
        # cuDNN has masks of its own, and no backward pass in evaluation mode.
        module.train().dropout = 0.0
    return module.to(device, dtype)


@both_precisions
@settings(max_examples=80)
@given(recurrent_modules())
def test_every_form_is_unchanged_and_all_its_weights_have_rows(device, dtype, case):
    module, forward = case
    _, samples = check_rows(place(module, device, dtype), forward)
    blocks = 2 if isinstance(module, nn.GRU) or module.proj_size else 1
    assert len(samples) == blocks * module.num_layers * (1 + module.bidirectional)
    assert all(len(sample.uses) == 1 and sample.layout.kind == "recurrent" for sample in samples)


@settings(max_examples=40)
@given(recurrent_modules(), st.data())
def test_any_of_the_weights_may_be_frozen(device, case, data):
    module, forward = case
    names = [name for name, _ in module.named_parameters()]
    kept = data.draw(st.sets(st.sampled_from(names), min_size=1, max_size=3))
    for name, parameter in module.named_parameters():
        parameter.requires_grad_(name in kept)
    check_rows(place(module, device), forward)


@both_precisions
@pytest.mark.parametrize("kind", CELLS)
@pytest.mark.parametrize(("bias", "batch"), [(True, (2,)), (False, (2,)), (True, ())])
def test_cells_in_a_loop_give_one_position_a_step(device, dtype, kind, bias, batch):
    cell = CELLS[kind](3, 4, bias).to(device, dtype)
    x = torch.randn(5, *batch, 3, device=device, dtype=dtype)

    def forward():
        states = [None]
        for step in x:
            states.append(cell(step, states[-1]))
        return states

    _, samples = check_rows(cell, forward)
    assert all(set(sample.lengths().tolist()) == {5} for sample in samples)


def test_rows_give_the_states_in_the_order_of_processing(device):
    rnn = nn.RNN(2, 3, bidirectional=True, device=device)
    sequences = [torch.randn(length, 2, device=device) for length in (4, 2, 1)]
    _, (forwards, backwards) = record(rnn, lambda: rnn(pack_sequence(sequences)))
    assert forwards.lengths().tolist() == backwards.lengths().tolist() == [4, 2, 1]
    for index, sequence in enumerate(sequences):
        states, padding = rnn(sequence)[0], (0, 0, 0, 4 - len(sequence))
        close(products(rnn, forwards)[0, index].tanh(), nn.functional.pad(states[:, :3], padding))
        close(products(rnn, backwards)[0, index].tanh(), nn.functional.pad(states[:, 3:].flip(0), padding))


def test_weights_that_share_one_buffer_as_on_cudnn(device):
    lstm, x = nn.LSTM(2, 3, 2, device=device), torch.randn(4, 2, 2, device=device)
    nn.utils.vector_to_parameters(nn.utils.parameters_to_vector(lstm.parameters()).detach(), lstm.parameters())
    assert lstm.weight_hh_l1.storage_offset() > 0
    check_rows(lstm, lambda: lstm(x))


def test_the_kernel_runs_when_the_weights_are_not_wanted(device):
    lstm, x = nn.LSTM(2, 3, device=device), torch.randn(4, 2, 2, device=device)
    with Recorder(trainable(lstm), wanted=()) as recorder:
        output = lstm(x)[0]
    assert not recorder.uses
    assert output.grad_fn.name() == lstm(x)[0].grad_fn.name()


@both_precisions
@pytest.mark.parametrize("kind", MODULES)
def test_checkpointing_recomputes_what_was_recorded(device, dtype, kind):
    model = nn.ModuleList([nn.Linear(2, 3), MODULES[kind](3, 4, 2, dropout=0.3), CELLS[kind](4, 2)]).to(device, dtype)
    place(model[1], device, dtype)
    x = torch.randn(4, 2, 2, device=device, dtype=dtype)

    def segment(x):
        return model[2](nn.functional.dropout(model[1](model[0](x).tanh())[0][-1].sin()))

    check_rows(model, lambda: checkpoint(segment, x, use_reentrant=False))


@pytest.mark.parametrize("make", [*MODULES.values(), *CELLS.values()])
def test_autocast_keeps_the_types_of_the_kernel(device, make):
    module, x = make(3, 4).to(device), torch.randn(5, 3, device=device)
    with torch.autocast(device.type), torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
        expected, (result, samples) = module(x), record(module, lambda: module(x))
    assert_close(tensors_in(result), tensors_in(expected), rtol=0.05, atol=0.05)
    gradients = [torch.autograd.grad(scalar_of(each), list(module.parameters())) for each in (result, expected)]
    assert_close(*gradients, rtol=0.05, atol=0.05)
    assert all(sample.inputs().gram().dtype == torch.float32 for sample in samples)


def test_a_linear_layer_after_a_time_first_module_finds_the_examples():
    model, x = nn.ModuleList([nn.GRU(2, 3), nn.Linear(3, 1)]), torch.randn(5, 2, 2)
    _, samples = check_rows(model, lambda: model[1](model[0](x)[0]))
    assert [sample.lengths().tolist() for sample in samples] == [[5, 5]] * 3
