"""A few discarded steps before a run that is timed."""

from contextlib import suppress
from dataclasses import replace

from kfac_analysis.problems import Problem
from kfac_analysis.training.settings import Settings
from kfac_analysis.training.trainer import Trainer, own_random_numbers

# The first step builds the optimizer's state, and the second is the first to use it.
OPENING_STEPS = 2


def on_opening_batches(problem: Problem, settings: Settings) -> Settings:
    """The same run on no more data than its opening steps read."""
    return replace(settings, examples=OPENING_STEPS * (settings.batch_size or problem.batch_size))


def rehearse(problem: Problem, settings: Settings) -> None:
    """Pay off the clock for lazy imports, compilation and kernels' first calls, which only a first run would meet."""
    with own_random_numbers(settings), suppress(Exception):  # The real run reports whatever goes wrong.
        trainer = Trainer(problem, on_opening_batches(problem, settings))
        for _ in range(OPENING_STEPS):
            trainer.step()
