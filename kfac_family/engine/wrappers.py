"""What Lightning's and Accelerate's wrappers do to an optimizer. Neither framework is imported."""

import sys
from collections.abc import Callable
from functools import partial
from types import FrameType
from typing import Any

ACCELERATE = "accelerate.optimizer"
WRAPPER_DEPTH = 8  # torch's hooks, a scheduler and a GradScaler stand between a wrapper and the step
FORWARDED = ("record", "warm_start", "summary", "diagnostics", "preconditioner", "rates_at")

DROPPED_BY_ACCELERATE = """\
With gradient_accumulation_steps, Accelerate calls the closure of only the last batch of each step. Write:

    with accelerator.accumulate(model):
        with opt.record(closure):
            accelerator.backward(closure())
        opt.step()
        opt.zero_grad()"""


def lightning_module(closure: Any) -> Any:
    """The module, if this is the closure that Lightning passes to every step, whether or not the user gave one."""
    is_wrapped = type(closure) is partial and getattr(closure.func, "__name__", "") == "_wrap_closure"
    return closure.args[0] if is_wrapped and hasattr(closure.args[0], "_trainer") else None


def stands_for_no_closure(closure: Any) -> bool:
    """Whether Lightning's closure only runs its hooks."""
    return getattr(closure.args[-1], "__name__", "") == "do_nothing_closure"


def refuse_dropped_closures() -> None:
    """Call it only if Accelerate has been imported."""
    names = vars(sys.modules[ACCELERATE])
    frame: FrameType | None = sys._getframe(2)
    for _ in range(WRAPPER_DEPTH):
        if frame is None:
            return
        if frame.f_globals is names and "self" in frame.f_locals:
            if frame.f_locals["self"].gradient_state.num_steps > 1:
                raise ValueError(DROPPED_BY_ACCELERATE)
            return
        frame = frame.f_back


def show_through_accelerate(kind: type) -> None:
    """Let the wrapper that `prepare` returns show `record` and the like. It has no hook for that, unlike Lightning's.

    Around any other kind of optimizer it behaves as before.
    """
    wrapper = getattr(sys.modules.get(ACCELERATE), "AcceleratedOptimizer", None)
    if wrapper is None or hasattr(wrapper, "__getattr__"):
        return

    def forward(self: Any, name: str) -> Any:
        if name not in FORWARDED or not isinstance(self.optimizer, kind):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return partial(_record, self) if name == "record" else getattr(self.optimizer, name)

    wrapper.__getattr__ = forward


def _record(wrapper: Any, closure: Callable[[], Any] | None = None) -> Any:
    """`accelerator.backward` divides the loss by the number of batches in a step, so a replay must too."""
    batches = wrapper.gradient_state.num_steps
    return wrapper.optimizer.record((lambda: closure() / batches) if callable(closure) and batches > 1 else closure)
