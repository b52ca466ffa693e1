"""A parameter group's settings."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor

from kfac_family.core import settings

WARM_UP, COOL_DOWN = 0.02, 0.2  # shares of `total_steps`


def check_group(group: dict[str, Any], defaults: dict[str, Any]) -> None:
    settings.number("lr", float(group["lr"]) if isinstance(group["lr"], Tensor) else group["lr"])
    settings.number("weight_decay", group["weight_decay"])
    settings.instance("decoupled_weight_decay", group["decoupled_weight_decay"], bool)
    if group["total_steps"] is not None:
        settings.count("total_steps", group["total_steps"])
    # Other keys are the user's own, as in torch. These two would seem to act, and do nothing.
    if "damping" in group:
        raise ValueError("damping belongs to the whole optimizer, and cannot be set for one parameter group.")
    if settings.fraction("momentum", group.get("momentum", 0.0)) and "momentum" not in defaults:
        raise ValueError("A parameter group sets momentum, but the optimizer was built without any.")


def scheduled(group: dict[str, Any], index: int) -> dict[str, Any]:
    """The group as the step with this index sees it. Past `total_steps` the rate rises again, as slowly as it fell."""
    if (total := group["total_steps"]) is None:
        return group
    factor = min(1.0, (index + 1) / (WARM_UP * total), (abs(total - 1 - index) + 1) / (COOL_DOWN * total))
    return group | {"lr": float(group["lr"]) * factor}


def l2_of(group: dict[str, Any]) -> float:
    """The coefficient of the group's L2 term in the objective."""
    return 0.0 if group["decoupled_weight_decay"] else float(group["weight_decay"])


def l2_by_name(groups: Iterable[tuple[dict[str, Any], list[str]]]) -> dict[str, float]:
    """For the parameters that have an L2 term."""
    return {name: l2 for group, names in groups if (l2 := l2_of(group)) for name in names}
