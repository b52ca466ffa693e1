"""torch's own tools for optimizer state."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict

import kfac_family as kf
from loops.harness import Mixed, Run, assert_identical, every_method, tensors

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled", "ignore:TypedStorage")


def through_dcp(source, target, folder, **options):
    def state(run):
        return dict(
            zip("mo", get_state_dict(run.model, run.optimizer, options=StateDictOptions(**options)), strict=True)
        )

    dcp.save(state(source), checkpoint_id=folder, no_dist=True)
    dcp.load(loaded := state(target), checkpoint_id=folder, no_dist=True)
    both = {"model_state_dict": loaded["m"], "optim_state_dict": loaded["o"]}
    set_state_dict(target.model, target.optimizer, **both, options=StateDictOptions(**options))
    return target


def frozen_in_part():
    model = Mixed()
    model.embedding.requires_grad_(False), model.head.bias.requires_grad_(False)
    return model


def two_groups(model):
    parameters = list(model.parameters())
    return [{"params": parameters[3:], "weight_decay": 0.1}, {"params": parameters[:3]}]


@every_method
def test_distributed_checkpoint_resumes_bit_for_bit(method, tmp_path):
    unbroken, new = (Run(method, frozen_in_part, groups=two_groups, exact=False) for _ in range(2))
    resumed = through_dcp(unbroken.train(range(3)), new, tmp_path)
    assert_identical(resumed.train([3, 4]).state(), unbroken.train([3, 4]).state())


@pytest.mark.parametrize("options", [{}, {"full_state_dict": True}, {"cpu_offload": True}], ids=str)
@pytest.mark.parametrize(("saved_after", "loaded_after"), [(0, 0), (0, 2), (3, 1)])
def test_it_does_so_from_any_step_into_any_other(options, saved_after, loaded_after, tmp_path):
    unbroken, new = Run("kbfgs", Mixed).train(range(saved_after)), Run("kbfgs", Mixed).train(range(loaded_after))
    resumed = through_dcp(unbroken, new, tmp_path, **options)
    assert_identical(resumed.train([5]).state(), unbroken.train([5]).state())


def test_state_that_torch_drops_with_a_frozen_parameter_is_missed(tmp_path):
    with pytest.raises(kf.CheckpointError, match="is now frozen"):
        through_dcp(Run("kfac", Mixed).train([0]), Run("kfac", frozen_in_part), tmp_path)


@every_method
def test_hooks_see_and_may_change_the_whole_state(method):
    def negated(state):
        return torch.utils._pytree.tree_map_only(torch.Tensor, torch.neg, state)

    run, other, seen = Run(method).train(range(2)), Run(method), []
    plain = run.optimizer.state_dict()
    run.optimizer.register_state_dict_post_hook(lambda _, state: {"wrapped": negated(state)}, prepend=True)
    other.optimizer.register_load_state_dict_pre_hook(lambda _, state: negated(state["wrapped"]))
    other.optimizer.register_load_state_dict_post_hook(lambda opt: seen.append(opt.recipe.steps))
    saved = run.optimizer.state_dict()
    assert len(tensors(saved)) == len(tensors(plain))
    other.optimizer.load_state_dict(saved)
    assert seen == [2]
    assert_identical(other.optimizer.state_dict(), plain)
