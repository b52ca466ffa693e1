"""The keywords that an experiment file gives to a method or a part, each checked at its own place."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from kfac_analysis.experiments.document import Node
from kfac_analysis.training.naming import PART, part_builder, spelling_for
from kfac_layers import canonical


def keyword_entries(entries: dict[str, Node], builder: Callable[..., Any]) -> dict[str, Node]:
    """The entries under the builder's spellings of their keys."""
    spelt: dict[str, Node] = {}
    for key, entry in entries.items():
        with entry.blamed():
            name = spelling_for(builder, key)
        if spelt.setdefault(name, entry) is not entry:
            raise entry.error(f"{name} is given twice.")
    return spelt


def with_weight_decay_lifted(entries: dict[str, Node]) -> dict[str, Node]:
    """Among the options it is the method's own too, and so the same setting."""
    options = entries["options"].items() if "options" in entries else {}
    lifted = dict(entries)
    for key in [key for key in options if canonical(key) == "weight-decay"]:
        if "weight_decay" in lifted:
            raise options[key].error("weight_decay is given twice.")
        lifted["weight_decay"] = options.pop(key)
        lifted["options"] = replace(entries["options"], value={name: node.value for name, node in options.items()})
    return lifted


def checked_value(node: Node) -> Any:
    """The value, once the name and the keywords of each part in it are known to exist."""
    if isinstance(node.value, list):
        return [checked_value(replace(node, value=item)) for item in node.value]
    if not isinstance(node.value, Mapping):
        return node.value
    table = {PART if canonical(key) == PART else key: entry for key, entry in node.items().items()}
    if part := table.pop(PART, None):
        with part.blamed():
            builder = part_builder(part.as_text())
        table = {PART: part} | keyword_entries(table, builder)
    return {key: checked_value(entry) for key, entry in table.items()}
