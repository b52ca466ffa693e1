"""One block of the preconditioner, with its bookkeeping."""

from kfac_family.curvature.rule import Rule
from kfac_family.part import Part, is_built_in
from kfac_layers import Layout


class Block(Part):
    transient = ("layout", "stackable")

    def __init__(self, layout: Layout, rule: Rule, owner: int, reason: str = "") -> None:
        self.layout, self.rule, self.owner = layout, rule, owner  # the owner is its estimator's index
        self.reason = reason  # why it has no factors from a layer
        # Another package's part may mix the groups of its tensors, so it gets its blocks one at a time.
        self.stackable = bool(rule.applied_from) and all(is_built_in(type(part)) for part in rule.parts())
        self.updates = 0
        self.awaited = True  # statistics are due, and will be taken when the block is next used
        self.warm = False  # a warm start has just set its averages
        self.fresh = False  # its averages are newer than its factorisation
        self.owed = False  # inverses fell due while it was not in use
        self.damped_at = 0.0  # the policy's value at that factorisation
        self.events: dict[str, int] = {}

    def parts(self, idle: bool = False) -> list[Part]:
        # What lies inside a stackable rule is shared by the whole stack, so no step changes it.
        return [self, self.rule] if self.stackable and not idle else super().parts(idle)
