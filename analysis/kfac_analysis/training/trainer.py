"""A model and its optimizer at work on a problem: stepping, measuring and saving their state."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

import kfac_family as kf
from kfac_analysis.errors import InputError
from kfac_analysis.problems import Examples, Problem
from kfac_analysis.training.methods import Method
from kfac_analysis.training.result import Row
from kfac_analysis.training.settings import Settings


class DivergenceError(ArithmeticError):
    """The loss is out of control."""


class Trainer:
    """Seeds torch's global generator, which initialises the model and drives any dropout."""

    def __init__(self, problem: Problem, settings: Settings, method: Method | None = None) -> None:
        self.settings, self.loss = settings, problem.loss
        check_fit(problem, settings)
        self.device, dtype = torch.device(settings.device), getattr(torch, settings.dtype)
        self.batch_size = settings.batch_size or problem.batch_size
        self._usual_batch = problem.batch_size
        self.train = problem.train[: settings.examples].to(self.device, dtype)
        self.held_out = problem.held_out.to(self.device, dtype)
        self._evaluated = [_sample(split, settings.evaluate_on) for split in (self.train, self.held_out)]

        torch.manual_seed(settings.seed)
        self.model = problem.model().to(self.device, dtype)
        self.method = method or Method(settings)
        self.optimizer, self.penalty = self.method.build(self.model)
        self._rates: list[Any] = [group.get("lr") for group in self.optimizer.param_groups]
        self.steps_per_epoch = 1 if self.method.curvature_share else len(self.train) // self.batch_size

        self.steps, self.seconds, self.cpu_seconds = 0, 0.0, 0.0
        self._shuffled: tuple[int, Tensor] | None = None

    @property
    def epochs(self) -> float:
        return self.steps / self.steps_per_epoch

    @property
    def spent(self) -> float:
        """The share of the budget that is used up."""
        return self.settings.spent(self.epochs, self.steps, self.seconds, self.cpu_seconds)

    @property
    def resumable(self) -> bool:
        """Other optimizers may keep state outside `state_dict()`, or in objects that only unpickling restores."""
        return isinstance(self.optimizer, kf.SecondOrder) or type(self.optimizer).__module__.startswith("torch.optim.")

    def step(self) -> None:
        with self._clock():
            if self.settings.warmup or self.settings.schedule != "constant":
                for group, rate in zip(self.optimizer.param_groups, self._rates, strict=True):
                    group["lr"] = rate * self.settings.rate_factor(self.steps, self.spent)
            if isinstance(self.optimizer, kf.SecondOrder):
                self._second_order_step(self.optimizer)
            else:
                self._plain_step()
        self.steps += 1

    def _second_order_step(self, optimizer: kf.SecondOrder) -> None:
        if self.method.warm_start and self.steps == 0:
            optimizer.warm_start(self._chunks(self.train))
        if share := self.method.curvature_share:
            subset = self.train[self._order()[: math.ceil(share * len(self.train))]]
            optimizer.step(self._chunks(self.train), curvature=self._chunks(subset))
        else:
            optimizer.step(self.closure(self._batch()))
        self.penalty.after_step(optimizer)

    def _plain_step(self) -> None:
        forward = self.closure(self._batch())

        def closure() -> float:
            self.optimizer.zero_grad()
            loss = forward()
            loss.backward()
            if not math.isfinite(value := loss.item()):
                raise DivergenceError(f"the loss of a batch is {value}")
            return value + self.penalty.add_to_gradient(with_value=self.method.needs_closure)

        if self.method.needs_closure:
            self.optimizer.step(closure)
        else:
            closure()
            self.optimizer.step()

    def _order(self) -> Tensor:
        """This epoch's order of the examples, a function of the seed and the epoch alone."""
        epoch = self.steps // self.steps_per_epoch
        if self._shuffled is None or self._shuffled[0] != epoch:
            order = np.random.default_rng([self.settings.seed, epoch]).permutation(len(self.train))
            self._shuffled = epoch, torch.from_numpy(order).to(self.device)
        return self._shuffled[1]

    def _batch(self) -> Examples:
        start = self.steps % self.steps_per_epoch * self.batch_size
        return self.train[self._order()[start : start + self.batch_size]]

    def closure(self, examples: Examples) -> Callable[[], Tensor]:
        return lambda: self.loss(self.model(examples.inputs), examples.targets)

    def _chunks(self, examples: Examples) -> list[Callable[[], Tensor]]:
        def mean_over(chunk: Examples) -> Callable[[], Tensor]:
            return lambda: kf.as_mean(self.closure(chunk)(), len(chunk))

        return [mean_over(chunk) for chunk in examples.split(self.batch_size)]

    @contextmanager
    def _clock(self) -> Iterator[None]:
        self._synchronize()
        wall, cpu = time.perf_counter(), time.process_time()
        yield
        self._synchronize()
        self.seconds += time.perf_counter() - wall
        self.cpu_seconds += time.process_time() - cpu

    def _synchronize(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)

    @torch.no_grad()
    def measure(self) -> Row:
        """The whole training objective, the held-out loss, and what the method says of its last step."""
        train, held_out = self._evaluated
        modes = [(module, module.training) for module in self.model.modules()]
        self.model.eval()
        row = {
            "step": self.steps,
            "epoch": self.epochs,
            "seconds": self.seconds,
            "cpu_seconds": self.cpu_seconds,
            "train_loss": self.mean_loss(train, self._usual_batch) + self.penalty.value(),
            "held_out_loss": self.mean_loss(held_out, self._usual_batch),
        }
        for module, training in modes:
            module.training = training
        diagnostics = self.optimizer.diagnostics if isinstance(self.optimizer, kf.SecondOrder) else {}
        return row | {name: value for name, value in diagnostics.items() if name not in row}

    def mean_loss(self, examples: Examples, at_once: int) -> float:
        chunks = examples.split(max(self.batch_size, at_once))
        return sum(float(self.closure(chunk)()) * len(chunk) for chunk in chunks) / len(examples)

    def state_dict(self) -> dict[str, Any]:
        return {
            "model": self.model.state_dict(),
            "optimizer": self.optimizer.state_dict() if self.resumable else None,
            "clocks": (self.steps, self.seconds, self.cpu_seconds),
            "random": torch.get_rng_state(),
            "cuda_random": torch.cuda.get_rng_state(self.device) if self.device.type == "cuda" else None,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.model.load_state_dict(state["model"])
        self.optimizer.load_state_dict(state["optimizer"])
        steps, seconds, cpu_seconds = state["clocks"]
        self.steps, self.seconds, self.cpu_seconds = int(steps), float(seconds), float(cpu_seconds)
        torch.set_rng_state(state["random"])
        if self.device.type == "cuda":
            torch.cuda.set_rng_state(state["cuda_random"], self.device)


def _sample(examples: Examples, count: int | None) -> Examples:
    """The same rows for every method and seed, at random because data may be stored in order."""
    if count is None or count >= len(examples):
        return examples
    return examples[torch.from_numpy(np.random.default_rng(0).permutation(len(examples))[:count])]


def own_random_numbers(settings: Settings) -> AbstractContextManager[None]:
    """Restores the global generators, which a `Trainer` seeds."""
    devices = range(torch.cuda.device_count()) if settings.device != "cpu" else []
    return cast(AbstractContextManager[None], torch.random.fork_rng(devices))


def check_fit(problem: Problem, settings: Settings) -> None:
    """Refuse a batch that the data cannot fill, and a device that is not here."""
    batch_size, examples = settings.batch_size or problem.batch_size, len(problem.train[: settings.examples])
    if batch_size > examples:
        raise InputError(f"batch_size is {batch_size:,}, but there are {examples:,} training examples.")
    gpus = torch.cuda.device_count()
    available = ["cpu", *(["cuda"] if gpus else []), *(f"cuda:{index}" for index in range(gpus))]
    if settings.device not in available:
        raise InputError(f"There is no device {settings.device!r} here. Choose from: {', '.join(available)}.")
