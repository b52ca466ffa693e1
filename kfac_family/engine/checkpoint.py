"""The parts' state within `state_dict()`."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor
from torch.nn.parameter import is_lazy

from kfac_family.core.part import CheckpointError
from kfac_family.engine.migrations import from_version_1, restore_earlier_parts
from kfac_family.engine.packing import pack, unpack
from kfac_family.engine.runner import ClosureRunner

KEY = "kfac_family"
VERSION = 2

NO_STATE = """\
This is not the state_dict() of a kfac-family optimizer, or it has lost its state. torch's set_state_dict drops \
that with the last trainable parameter's, if that parameter is now frozen."""


def add_to(state_dict: dict[str, Any], runner: ClosureRunner) -> None:
    """Put it all in one parameter's `state`, and a blank in the others'.

    torch.distributed.checkpoint keeps only `state` and `param_groups`, and wants an entry for each trainable parameter.
    It loads into the tensors of a new optimizer, which has none yet, but it takes a tuple whole.
    """
    recipe = runner.recipe.state()
    text, tensors = pack({"method": runner.method, "groups": _groups(runner), "size": _size(recipe), "recipe": recipe})
    whole = {"description": text, "tensors": (tensors | {"device": runner.wrapped.like()},)}
    trainable = [runner.wrapped.parameters[name].requires_grad for names in runner.names for name in names]
    indices = [index for group in state_dict["param_groups"] for index in group["params"]]
    _, holder = max(zip(trainable, indices, strict=True))
    for index in indices:
        own = {"version": VERSION, "description": "", "tensors": ()} | (whole if index == holder else {})
        state_dict["state"][index] = state_dict["state"].get(index, {}) | {KEY: own}


def read(state_dict: Mapping[str, Any]) -> dict[str, Any]:
    """The library's own part of a `state_dict()` of any version, as nested tensors and plain values."""
    entries = (entry[KEY] for entry in state_dict.get("state", {}).values() if KEY in entry)
    own = state_dict.get(KEY) or next(
        (each for each in entries if each["version"] != VERSION or each["description"]), None
    )
    if own is None:
        raise CheckpointError(NO_STATE)
    if own["version"] not in range(1, VERSION + 1):
        raise CheckpointError(
            f"The checkpoint has format version {own['version']}, and this release reads versions up to {VERSION}. "
            "Upgrade kfac-family."
        )
    try:
        stored = own if own["version"] == 1 else unpack(own["description"], *own["tensors"])
    except (TypeError, ValueError, RuntimeError) as error:
        raise CheckpointError(f"The checkpoint is incomplete or damaged: {error}.") from error
    if (size := _size(stored["recipe"])) != stored["size"]:
        raise CheckpointError(f"The checkpoint is incomplete or damaged: it has {size} values, not {stored['size']}.")
    return {**stored, "recipe": from_version_1(stored["recipe"])} if own["version"] == 1 else stored


def load_from(state_dict: dict[str, Any], runner: ClosureRunner) -> dict[str, Any]:
    """Load the parts, and return what is left for torch, which would cast their state to the parameters' dtype."""
    stored, like = read(state_dict), runner.wrapped.like()

    def place(tensor: Tensor) -> Tensor:
        return tensor.to(like.device, like.dtype if tensor.is_floating_point() else None, copy=True)

    _refuse_misfit(stored, runner)
    try:
        restore_earlier_parts(runner.recipe, stored["recipe"])
        runner.recipe.load(stored["recipe"], place)
    except CheckpointError as error:
        raise CheckpointError(f"{error} It was saved by {stored['method']}, and this is {runner.method}.") from None
    entries, groups = state_dict["state"], state_dict["param_groups"]
    indices = (index for group in groups for index in group["params"])
    others = {index: {name: each for name, each in entries.get(index, {}).items() if name != KEY} for index in indices}
    return {"state": others, "param_groups": groups}


def _refuse_misfit(stored: Mapping[str, Any], runner: ClosureRunner) -> None:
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
