"""The parts' state within `state_dict()`."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor
from torch.nn.parameter import is_lazy

from kfac_family.core.part import CheckpointError
from kfac_family.engine.migrations import from_version_1
from kfac_family.engine.runner import ClosureRunner

KEY = "kfac_family"
VERSION = 2

NO_STATE = """\
This is not the state_dict() of a kfac-family optimizer, or it has lost its state. torch's set_state_dict drops \
that with the last trainable parameter's, if that parameter is now frozen."""


def add_to(state_dict: dict[str, Any], runner: ClosureRunner) -> None:
    """Put it all in one parameter's `state`, and a blank in the others'.

    torch.distributed.checkpoint keeps only `state` and `param_groups`, wants an entry for each trainable parameter,
    and loads into the tensors of a new optimizer, which has none yet. It takes a tuple whole.
    """
    recipe = runner.recipe.state()
    own = {"version": VERSION, "method": runner.method, "groups": _groups(runner), "size": _size(recipe)}
    parameters = [runner.wrapped.parameters[name] for names in runner.names for name in names]
    indices = [index for group in state_dict["param_groups"] for index in group["params"]]
    _, holder = max(zip((each.requires_grad for each in parameters), indices, strict=True))
    for index in indices:
        blob = (own | {"recipe": recipe},) if index == holder else ()
        state_dict["state"][index] = state_dict["state"].get(index, {}) | {KEY: blob}


def load_from(state_dict: dict[str, Any], runner: ClosureRunner) -> dict[str, Any]:
    """Load the parts, and return what is left for torch, which would cast their state to the parameters' dtype."""
    entries = state_dict.get("state", {})
    held = (
        [state_dict[KEY]] if KEY in state_dict else [each for entry in entries.values() for each in entry.get(KEY, ())]
    )
    if not held:
        raise CheckpointError(NO_STATE)
    stored, like = held[0], runner.wrapped.like()

    def place(tensor: Tensor) -> Tensor:
        return tensor.to(like.device, like.dtype if tensor.is_floating_point() else None, copy=True)

    _refuse_misfit(stored, runner)
    try:
        runner.recipe.load(from_version_1(stored["recipe"]) if stored["version"] == 1 else stored["recipe"], place)
    except CheckpointError as error:
        raise CheckpointError(f"{error} It was saved by {stored['method']}, and this is {runner.method}.") from None
    groups = state_dict["param_groups"]
    indices = (index for group in groups for index in group["params"])
    others = {index: {name: each for name, each in entries.get(index, {}).items() if name != KEY} for index in indices}
    return {"state": others, "param_groups": groups}


def _refuse_misfit(stored: Mapping[str, Any], runner: ClosureRunner) -> None:
    if stored["version"] not in range(1, VERSION + 1):
        raise CheckpointError(
            f"The checkpoint has format version {stored['version']}, and this release reads versions up to {VERSION}. "
            "Upgrade kfac-family."
        )
    if (size := _size(stored["recipe"])) != stored["size"]:
        raise CheckpointError(f"The checkpoint is incomplete or damaged: it has {size} values, not {stored['size']}.")
    both = _groups(runner), stored["groups"]
    ours, theirs = ({name: shape for group in groups for name, shape in group.items()} for groups in both)
    for name in ours | theirs:
        if name in ours and name in theirs and theirs[name] is None:  # it was still lazy, and so had no state
            continue
        if name in ours and name in theirs and ours[name] is None:
            raise CheckpointError(f"The parameter {name} is still lazy. Load the model's state before the optimizer's.")
        if ours.get(name, "absent") != theirs.get(name, "absent"):
            raise CheckpointError(
                f"The checkpoint is from another model: the parameter {name} is "
                f"{theirs.get(name, 'absent')} there and {ours.get(name, 'absent')} here."
            )
    if [set(group) for group in both[0]] != [set(group) for group in both[1]]:
        here, there = ([list(group) for group in groups] for groups in both)
        raise CheckpointError(f"The checkpoint has other parameter groups: {there} there and {here} here.")


def _groups(runner: ClosureRunner) -> list[dict[str, list[int] | None]]:
    shapes = {name: None if is_lazy(each) else list(each.shape) for name, each in runner.wrapped.parameters.items()}
    return [{name: shapes[name] for name in names} for names in runner.names]


def _size(state: Any) -> int:
    """How many values a state holds."""
    if isinstance(state, Mapping | list | tuple):
        return sum(map(_size, state.values() if isinstance(state, Mapping) else state))
    return state.numel() if isinstance(state, Tensor) else 1
