"""The callback for a Lightning `Trainer`."""

from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from kfac_family.optimizer import SecondOrder
from kfac_layers.signatures import signature


class SecondOrderCallback(Callback):
    """Shows the optimizer every batch of a step, as accumulation, `"16-mixed"` and manual optimization require.

    Where a method evaluates the loss again, only `training_step` runs: no hook does, and nothing is logged.
    Under manual optimization that would take its steps again, so such a method needs a closure from the module.
    """

    def __init__(self) -> None:
        self._batch = ExitStack()

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        self._batch.close()
        for optimizer in trainer.optimizers:
            if not isinstance(optimizer, SecondOrder):
                continue
            if pl_module.automatic_optimization:
                self._batch.enter_context(optimizer.record(partial(_loss, trainer, batch, batch_idx)))
            elif not optimizer.recipe.needing_a_closure():
                self._record(optimizer)
                # A step ends the recording, and one batch may take several.
                self._batch.enter_context(optimizer.register_step_post_hook(self._record))

    def _record(self, optimizer: Any, *args: Any) -> None:
        self._batch.enter_context(optimizer.record())

    def on_train_batch_end(self, *args: Any, **kwargs: Any) -> None:
        self._batch.close()

    def on_train_epoch_end(self, *args: Any, **kwargs: Any) -> None:
        self._batch.close()  # a module can end the epoch before its batch runs

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._batch.close()


def _loss(trainer: Trainer, batch: Any, index: int) -> Any:
    module = trainer.lightning_module
    arguments = (batch, index) if len(signature(module.training_step).parameters) > 1 else (batch,)
    vars(module)["log"] = lambda *args, **kwargs: None
    try:
        output = trainer.strategy.training_step(*arguments)
    finally:
        del vars(module)["log"]
    loss = output.get("loss") if isinstance(output, Mapping) else output
    return None if loss is None else loss / trainer.accumulate_grad_batches
