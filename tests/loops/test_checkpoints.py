import copy
import pickle

import pytest
import torch
from torch import nn

import kfac_family as kf
from kfac_family.engine.checkpoint import KEY, VERSION, read
from loops import stored
from loops.harness import (
    METHODS,
    Mixed,
    Run,
    accepts,
    assert_identical,
    assert_same_steps,
    both_precisions,
    every_method,
    leaves,
    noisy,
    tensors,
    through_a_file,
)

STORED = [
    pytest.param(method, run, id=f"{path.stem}-{method}")
    for path in sorted(stored.FOLDER.glob("version-*.pt"))
    for method, run in torch.load(path, weights_only=True).items()
]


@every_method
@both_precisions
def test_resuming_between_two_factorisations_is_bit_identical(method, dtype, device):
    options = {"exact": False} | ({"inverses": 5} if accepts(method, "inverses") else {})
    unbroken = Run(method, noisy, dtype, device, seed=3, **options).train(range(7))
    saved = unbroken.state()
    unbroken.train(range(7, 20))
    resumed = Run(method, noisy, dtype, device, **options).load(through_a_file(saved)).train(range(7, 20))
    assert_identical(resumed.state(), unbroken.state())


@every_method
@pytest.mark.parametrize("steps", [0, 1])
def test_every_kind_of_block_resumes_after_a_warm_start(method, steps):
    unbroken = Run(method, Mixed, torch.float32, exact=False)
    unbroken.optimizer.warm_start([unbroken.closure(index) for index in (20, 21)])
    saved = through_a_file(unbroken.train(range(steps)).state())
    resumed = Run(method, Mixed, torch.float32, exact=False).load(saved)
    assert_identical(resumed.train([5]).state(), unbroken.train([5]).state())


@every_method
def test_a_state_dict_is_not_changed_by_later_steps_of_either_optimizer(method):
    run = Run(method).train(range(3))
    saved = run.optimizer.state_dict()
    before, other = copy.deepcopy(saved), Run(method)
    other.optimizer.load_state_dict(saved)
    run.train(range(3, 5)), other.train(range(3, 5))
    assert_identical(saved, before)


@every_method
def test_a_checkpoint_moves_to_a_device_and_back(method, device):
    unbroken = Run(method).train(range(3))
    there = Run(method, device=device).load(through_a_file(unbroken.state()))
    assert {tensor.device.type for tensor in tensors(there.optimizer.state_dict())} <= {device.type}
    back = Run(method).load(through_a_file(there.train(range(3, 5)).state())).train(range(5, 7))
    assert_same_steps(back, unbroken.train(range(3, 7)), 1e-6)


@every_method
def test_a_checkpoint_takes_the_precision_of_the_model(method):
    double = Run(method).train(range(3))
    single = Run(method, dtype=torch.float32).load(double.state())
    assert {tensor.dtype for tensor in tensors(single.optimizer.state_dict())} <= {torch.float32}
    assert_same_steps(single.train([3]), double.train([3]), 2e-2)


@every_method
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda run: pickle.loads(pickle.dumps(run))])
def test_a_copy_of_model_and_optimizer_goes_on_alike(method, duplicate):
    run = Run(method).train(range(2))
    twin = duplicate(run)
    assert_identical(twin.train(range(2, 4)).state(), run.train(range(2, 4)).state())


def wider():
    return nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 4))


def saved_by(method, *args, **options):
    return Run(method, *args, **options).train([0]).optimizer.state_dict()


def own(state):
    """The library's part of an optimizer's state_dict()."""
    return state.get(KEY) or next(entry[KEY] for entry in state["state"].values() if entry[KEY]["description"])


def newer(method):
    state = saved_by(method)
    own(state)["version"] += 1
    return state


def without_groups(method):
    return {"state": saved_by(method)["state"]}


def edited(edit):
    def make(method):
        entry = own(state := saved_by(method))
        entry["description"] = edit(entry["description"])
        return state

    return make


def by_layer(model):
    return [{"params": layer.parameters()} for layer in model[::2]]


@every_method
@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda method: saved_by(method, wider), r"another model.*0\.weight is \[5, 4\] there and \[4, 4\] here"),
        (lambda method: saved_by("shampoo" if method == "soap" else "soap"), "another method.*saved by (SOAP|Shampoo)"),
        (lambda method: saved_by(method, groups=by_layer), "other parameter groups"),
        (lambda method: torch.optim.Adam(wider().parameters()).state_dict(), "not the state_dict"),
        (newer, f"format version {VERSION + 1}"),
        (edited(lambda text: text.replace('"value":', '"other":')), "incomplete"),
        (edited(lambda text: text[:-9]), "incomplete or damaged"),
        (without_groups, "incomplete.*param_groups"),
    ],
    ids=["model", "method", "groups", "adam", "newer", "lost value", "cut short", "lost groups"],
)
def test_a_misfit_is_named_and_changes_nothing(method, make, message):
    run = Run(method).train([1])
    before = run.state()
    with pytest.raises(kf.CheckpointError, match=message):
        run.optimizer.load_state_dict(make(method))
    assert_identical(run.state(), before)


@every_method
def test_no_other_recipe_accepts_the_checkpoint_and_then_strays(method):
    source = Run(method).train([0])
    state, expected = source.state(), source.train([1]).weights
    for other in METHODS:
        try:
            run = Run(other).load(state)
        except kf.CheckpointError:
            assert other != method
        else:
            assert torch.equal(run.train([1]).weights, expected)


@pytest.mark.parametrize("damage", [dict.pop, lambda tensors, name: tensors.update({name: tensors[name][..., 1:]})])
def test_a_lost_or_cut_tensor_is_noticed(damage):
    (held,) = own(state := saved_by("kfac"))["tensors"]
    damage(held, next(name for name in held if name.endswith("inputs")))
    with pytest.raises(kf.CheckpointError, match="incomplete"):
        Run("kfac").optimizer.load_state_dict(state)


def test_a_truncated_file_never_reaches_the_optimizer(tmp_path):
    run, path = Run("kfac").train([0]), tmp_path / "optimizer.pt"
    before = run.state()
    torch.save(run.optimizer.state_dict(), path)
    path.write_bytes(path.read_bytes()[:-200])
    with pytest.raises((RuntimeError, OSError)):
        run.optimizer.load_state_dict(torch.load(path, weights_only=True))
    assert_identical(run.state(), before)


def test_the_present_version_is_stored():
    assert (stored.FOLDER / f"version-{VERSION}.pt").exists()


@pytest.mark.parametrize(("method", "saved"), STORED)
def test_a_stored_checkpoint_loads_whole_and_resumes(method, saved):
    run = Run(method, exact=False).load(saved["state"])
    if own(saved["state"]["optimizer"])["version"] == VERSION:
        assert_identical(run.state(), saved["state"])
        fresh = Run(method, exact=False).train(stored.BEFORE).state()
        assert _attributes(fresh) == _attributes(saved["state"])
    elif method == "newton-cg":  # the next batch's verdict now bounds lambda, and takes no step back
        way = (run.weights - saved["later weights"]).norm()
        assert (run.train(stored.AFTER).weights - saved["later weights"]).norm() < way / 3
        return
    torch.testing.assert_close(run.train(stored.AFTER).weights, saved["later weights"], rtol=0, atol=1e-7)


def _attributes(state):
    """The paths of the parts' own attributes, which unlike the contents of their dicts depend on no setting."""
    paths = leaves(read(state["optimizer"]))
    parts = {path.removesuffix("__part__") for path in paths if path.endswith("__part__")}
    return {
        part + "/".join(path.removeprefix(part).split("/")[:2])
        for path in paths
        for part in parts
        if path.startswith(part)
    }
