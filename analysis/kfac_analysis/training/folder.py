"""A run's folder: who may write to it, and the files in it."""

import hashlib
import json
import math
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from io import BytesIO
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout

from kfac_analysis.atomic import PARTIAL_SUFFIX, replacing, write_text
from kfac_analysis.errors import DamageError, InputError
from kfac_analysis.stored import FORMAT_VERSION, VERSION_KEY, read_json, versioned, write_json
from kfac_analysis.training.description import Description, describe_run, read_description
from kfac_analysis.training.metrics import as_csv, as_json, read_metrics
from kfac_analysis.training.result import Result, Row
from kfac_analysis.training.settings import Settings

SETTINGS, CHECKPOINT, METRICS, RESULT = "settings.json", "checkpoint.pt", "metrics.csv", "result.json"
LOCK = ".kfac-family.lock"
# A run keeps the name that it had in format 1, where `weight_decay` was the L2 coefficient.
_HASHED_AS = {"l2": "weight_decay", "weight_decay": "own_weight_decay"}


class BusyError(InputError):
    """Another process holds the folder."""


def folder_name(settings: Settings) -> str:
    """The same for the same settings, also once there are more of them, and different for any others."""
    usual = asdict(Settings())
    chosen = {_HASHED_AS.get(name, name): value for name, value in asdict(settings).items() if value != usual[name]}
    # 500 and 500.0 are one setting.
    spelt = json.dumps(json.loads(json.dumps(chosen), parse_int=float), sort_keys=True)
    digest = hashlib.sha256(spelt.encode()).hexdigest()
    return re.sub(r"[^\w-]", "-", f"{settings.problem[-40:]}-{settings.method[-40:]}-{digest[:10]}")


def holds_nothing(path: Path) -> bool:
    return all(entry.name in (LOCK, SETTINGS + PARTIAL_SUFFIX) for entry in path.glob("*"))


def read_result(folder: Path, settings: Settings, advice: str = "") -> Result | None:
    if not (path := folder / RESULT).exists():
        return None
    stored = read_json(path, advice)
    rows, divergence = read_metrics(stored.get("metrics"), path, advice), stored.get("divergence")
    finished = (stored.get("status"), divergence) == ("finished", None) and math.isfinite(rows[-1]["train_loss"])
    if not (finished or (stored.get("status") == "diverged" and isinstance(divergence, str) and divergence)):
        raise DamageError(path, "has a status that is missing, or at odds with its other entries", advice)
    return Result(settings, folder, rows, divergence)


class RunFolder:
    """The folder of the run that has these settings, on the data that has this fingerprint.

    A `lean` one gets no plots, and loses its checkpoint when the run has ended.
    """

    def __init__(self, path: Path, settings: Settings, fingerprint: str, lean: bool = False) -> None:
        self.path, self.settings, self.fingerprint, self.lean = path, settings, fingerprint, lean

    @contextmanager
    def claimed(self, defaults: int | None) -> Iterator[None]:
        """Hold the folder, which must be new, empty or this very run's, against other processes.

        A run that starts from its first step is recorded as having this version of the `defaults`.
        """
        self._refuse_if_foreign()  # Before locking too, so that no lock file lands in a stranger's folder.
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            # The operating system holds the lock, so a killed process leaves none behind.
            lock = FileLock(self.path / LOCK).acquire(timeout=0)
        except Timeout:
            raise BusyError(f"Another process is training in {self.path}.") from None
        with lock:
            self._refuse_if_foreign()
            described, begun = self.description(), any((self.path / name).exists() for name in (CHECKPOINT, RESULT))
            if described is None or (described.has_other_defaults and not begun):
                describe_run(self.path / SETTINGS, self.settings, self.fingerprint, defaults)
            yield

    def description(self) -> Description | None:
        return read_description(self.path / SETTINGS) if (self.path / SETTINGS).exists() else None

    def _refuse_if_foreign(self) -> None:
        advice = "Choose another folder with --out."
        if self.path.exists() and not self.path.is_dir():
            raise InputError(f"{self.path} is a file. {advice}")
        if holds_nothing(self.path):
            return
        if not (self.path / SETTINGS).exists():
            raise InputError(f"{self.path} is not empty and holds no run. {advice}")
        described = read_description(self.path / SETTINGS, advice)
        stored = asdict(described.settings) | {"data": described.data}
        if described.version == 1 and self.settings.weight_decay == 0:  # as it was for every method there
            stored["weight_decay"] = 0
        differences = [
            f"{name} is {stored[name]!r} there and {value!r} here"
            for name, value in (json.loads(json.dumps(asdict(self.settings))) | {"data": self.fingerprint}).items()
            if stored[name] != value
        ]
        if any(difference.startswith("data ") for difference in differences):
            advice += " If the problem draws its data at random, give it a seed."
        if differences:
            raise InputError(f"{self.path} holds another run: {'; '.join(differences)}. {advice}")

    def save_checkpoint(self, state: dict[str, Any], metrics: list[Row]) -> None:
        # Through memory: after a Ctrl-C, torch's writer finishes late, and aborts the process if its file has closed.
        torch.save({VERSION_KEY: FORMAT_VERSION, "metrics": metrics, **state}, content := BytesIO())
        with replacing(self.path / CHECKPOINT) as partial:
            partial.write_bytes(content.getbuffer())

    def restore(self, load: Callable[[dict[str, Any]], None]) -> list[Row]:
        """Hand the checkpoint, if there is one, to `load`, and return the metrics up to it."""
        path, advice = self.path / CHECKPOINT, "Delete it to start this run again."
        if not path.exists():
            return []
        try:
            state = torch.load(path, map_location="cpu", weights_only=True)
        except Exception as error:  # The type depends on where the damage is.
            raise DamageError(path, "is damaged, or holds more than tensors and numbers", advice) from error
        metrics = read_metrics(versioned(state, path, advice).get("metrics"), path, advice)
        try:
            load(state)
        except (ValueError, RuntimeError) as error:
            cause = " ".join(str(error).split())
            raise DamageError(path, f"no longer fits the model or the method ({cause})", advice) from error
        except (LookupError, TypeError, AttributeError) as error:
            raise DamageError(path, f"is damaged ({error!r})", advice) from error
        return metrics

    def save_metrics(self, metrics: list[Row]) -> None:
        write_text(self.path / METRICS, as_csv(metrics))

    def save_result(self, metrics: list[Row], divergence: str | None) -> Result:
        """Write the plots and then `result.json`, whose presence says that the run has ended."""
        result = Result(self.settings, self.path, metrics, divergence)
        self.save_metrics(metrics)
        if not self.lean:
            from kfac_analysis.training.plots import plot_losses  # Slow to import; errors should not wait.

            plot_losses([result], ["epoch"], self.path / "loss-epochs.png")
            plot_losses([result], ["seconds"], self.path / "loss-seconds.png")
        status = "diverged" if divergence else "finished"
        write_json(self.path / RESULT, {"status": status, "divergence": divergence, "metrics": as_json(metrics)})
        if self.lean:
            (self.path / CHECKPOINT).unlink(missing_ok=True)
        return result

    def load_result(self) -> Result | None:
        self._refuse_if_foreign()
        return read_result(self.path, self.settings, "Delete it to have it written again.")
