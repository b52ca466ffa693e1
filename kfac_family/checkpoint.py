"""The part of `state_dict()` that holds the parts' state.

It stands under a key of its own, because torch casts per-parameter state to the parameter's dtype.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import Tensor
from torch.nn.parameter import is_lazy

from kfac_family.intake import Intake
from kfac_family.part import CheckpointError, snapshot

KEY = "kfac_family"
VERSION = 1


def save(intake: Intake) -> dict[str, Any]:
    own = {"method": intake.method, "groups": _groups(intake), "recipe": intake.recipe.state()}
    return {KEY: {"version": VERSION, "size": _size(own["recipe"]), **own}}


@contextmanager
def loading(state_dict: Mapping[str, Any], intake: Intake) -> Iterator[dict[str, Any]]:
    """Load the parts' state, and yield the rest. If that or the enclosed block fails, put the old state back."""
    if not isinstance(state_dict, Mapping) or KEY not in state_dict:
        raise CheckpointError("This is not the state_dict() of a kfac-family optimizer.")
    like, restore = intake.subject.like(), snapshot(intake.recipe, idle=True)

    def place(tensor: Tensor) -> Tensor:
        return tensor.to(like.device, like.dtype if tensor.is_floating_point() else None, copy=True)

    try:
        saved = state_dict[KEY]
        _refuse_misfit(saved, intake)
        try:
            intake.recipe.load(saved["recipe"], place)
        except CheckpointError as error:
            raise CheckpointError(f"{error} It was saved by {saved['method']}, and this is {intake.method}.") from None
        yield {name: value for name, value in state_dict.items() if name != KEY}
    except BaseException as error:
        restore()
        if isinstance(error, KeyError):
            raise CheckpointError(f"The checkpoint is incomplete: it lacks {error}.") from error
        raise


def _refuse_misfit(saved: Mapping[str, Any], intake: Intake) -> None:
    if saved["version"] != VERSION:
        raise CheckpointError(
            f"The checkpoint has format version {saved['version']}, and this release reads version {VERSION}. "
            "Upgrade kfac-family."
        )
    if (size := _size(saved["recipe"])) != saved["size"]:
        raise CheckpointError(f"The checkpoint is incomplete or damaged: it has {size} values, not {saved['size']}.")
    both = _groups(intake), saved["groups"]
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


def _groups(intake: Intake) -> list[dict[str, list[int] | None]]:
    shapes = {name: None if is_lazy(each) else list(each.shape) for name, each in intake.subject.parameters.items()}
    return [{name: shapes[name] for name in names} for names in intake.names]


def _size(state: Any) -> int:
    """How many values a state holds."""
    if isinstance(state, Mapping | list | tuple):
        return sum(map(_size, state.values() if isinstance(state, Mapping) else state))
    return state.numel() if isinstance(state, Tensor) else 1
