"""The callback for a Hugging Face `Trainer`."""

from functools import partial
from typing import Any

from transformers import Trainer, TrainerCallback

from kfac_family.objective.model import DATA_PARALLEL
from kfac_family.optimizer import SecondOrder


class SecondOrderCallback(TrainerCallback):
    """Records each `training_step` of the trainer: `trainer.add_callback(SecondOrderCallback(trainer))`.

    It takes the trainer because callback events show neither the batch nor an exception.
    """

    def __init__(self, trainer: Trainer) -> None:
        self._trainer, self._training_step = trainer, trainer.training_step

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        trainer = self._trainer
        optimizer = getattr(trainer.optimizer, "optimizer", trainer.optimizer)  # inside Accelerate's wrapper
        if not isinstance(optimizer, SecondOrder):
            raise TypeError(
                f"The trainer's optimizer is {type(optimizer).__name__}. Pass optimizers=(kf.KFAC(model), None)."
            )
        if trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled:
            raise ValueError("FSDP and DeepSpeed shard the training. Factors need whole parameters: use DDP.")
        if trainer.args.n_gpu > 1:
            raise ValueError(DATA_PARALLEL)
        vars(trainer)["training_step"] = partial(self._record, optimizer)

    def _record(self, optimizer: SecondOrder, *args: Any, **kwargs: Any) -> Any:
        training_step = partial(self._training_step, *args, **kwargs)
        with optimizer.record(training_step):
            return training_step()
