"""What release 0.1.0 saved for each of its parts, and for users' own, loads whole and goes on."""

import gzip
import io

import pytest
import torch

import kfac_family as kf
from loops import catalogue, wide_release
from loops.catalogue import CASES, CaseRun
from loops.harness import Mixed, leaves, tensors, through_a_file

RELEASED = torch.load(catalogue.FILE, weights_only=True)
STORED = RELEASED["cases"]
every_case = pytest.mark.parametrize("name", STORED)


def loaded(name):
    return CaseRun(CASES[name]).load(through_a_file(STORED[name]["state"]))


def test_every_part_and_method_of_the_release_is_stored():
    assert STORED.keys() == CASES.keys()
    assert sorted(catalogue.METHODS) == sorted(RELEASED["methods"])
    saved = {leaf for path, leaf in leaves(STORED).items() if path.endswith("/__part__")}
    own = [value for name, value in vars(catalogue).items() if name in saved]
    saved |= {base.__name__ for part in own for base in part.__bases__}
    # A user's source would have had to name types that the release did not export.
    assert set(RELEASED["parts"]) - saved == {"Part", "Source"}
    assert set(RELEASED["parts"]) <= set(kf.__all__)


@pytest.mark.parametrize("name", ["kfac, with a pace", "own subclasses"])
def test_the_long_runs_were_saved_with_a_pace(name):
    assert STORED[name]["state"]["optimizer"]["kfac_family"]["recipe"]["damping"]["pace"] > 0


@every_case
def test_every_stored_tensor_is_loaded(name):
    kept = tensors(loaded(name).optimizer.state_dict())
    lost = [
        path
        for path, leaf in leaves(STORED[name]["state"]["optimizer"]).items()
        if isinstance(leaf, torch.Tensor) and not any(torch.equal(torch.atleast_1d(leaf), each) for each in kept)
    ]
    assert lost == []


@every_case
def test_training_goes_on_to_the_weights_of_the_release(name):
    run, expected = loaded(name), STORED[name]["later weights"]
    assert not torch.allclose(run.weights, expected[-1], rtol=0, atol=1e-5)
    later = run.later_weights()
    assert later.isfinite().all()
    # Before a batch norm the release's K-BFGS learnt from rounding errors, so the first new pair parts the two.
    alike = 1 if name.startswith("kbfgs") and CASES[name].model is Mixed else len(expected)
    if name == "newton-cg, every kind of block":  # the next batch's verdict now bounds lambda, and takes no step back
        alike = 2
    torch.testing.assert_close(later[:alike], expected[:alike], rtol=0, atol=1e-7)


@every_case
def test_saving_it_again_changes_no_later_step(name):
    run = loaded(name)
    again = CaseRun(CASES[name]).load(through_a_file(run.state()))
    assert torch.equal(again.later_weights(), run.later_weights())


@pytest.mark.parametrize("name", ["Progress", "Block", "Recipe"])
def test_a_user_s_part_may_have_had_the_name_of_an_inner_one(name):
    state = through_a_file(STORED["own policy"]["state"])
    state["optimizer"]["kfac_family"]["recipe"]["damping"]["__part__"] = name
    run = CaseRun(CASES["own policy"])
    policy = run.optimizer.recipe.damping
    policy.__class__ = type(name, (type(policy),), {})
    torch.testing.assert_close(run.load(state).later_weights(), STORED["own policy"]["later weights"])


@pytest.mark.parametrize("name", wide_release.CASES)
def test_a_side_that_would_now_be_split_keeps_its_stored_structure(name):
    stored = torch.load(io.BytesIO(gzip.decompress(wide_release.FILE.read_bytes())), weights_only=True)[name]
    run = CaseRun(wide_release.CASES[name]).load(stored["state"])
    run = CaseRun(wide_release.CASES[name]).load(through_a_file(run.state()))
    torch.testing.assert_close(run.later_weights(), stored["later weights"], rtol=0, atol=1e-7)
    (block,) = run.optimizer.preconditioner.blocks
    assert block.rule.moments["inputs"].shape == (1, 257, 257 if name.endswith("dense") else 1)
