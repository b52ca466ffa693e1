"""A run's folder: who may write to it, and the files in it."""

import csv
import hashlib
import io
import json
import math
import platform
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout

import kfac_family
from kfac_analysis.atomic import PARTIAL_SUFFIX, replacing, write_text
from kfac_analysis.errors import InputError
from kfac_analysis.stored import FORMAT_VERSION, VERSION_KEY, read_json, versioned, write_json
from kfac_analysis.training.result import Result, Row
from kfac_analysis.training.settings import Settings

SETTINGS, CHECKPOINT, METRICS, RESULT = "settings.json", "checkpoint.pt", "metrics.csv", "result.json"
LOCK = ".kfac-family.lock"


class BusyError(InputError):
    """Another process holds the folder."""


def folder_name(settings: Settings) -> str:
    """The same for the same settings, also once there are more of them, and different for any others."""
    usual = asdict(Settings())
    chosen = {name: value for name, value in asdict(settings).items() if value != usual[name]}
    # 500 and 500.0 are one setting.
    spelt = json.dumps(json.loads(json.dumps(chosen), parse_int=float), sort_keys=True)
    digest = hashlib.sha256(spelt.encode()).hexdigest()
    return re.sub(r"[^\w-]", "-", f"{settings.problem[-40:]}-{settings.method[-40:]}-{digest[:10]}")


class RunFolder:
    """The folder of the run that has these settings, on the data that has this fingerprint.

    Without a fingerprint it is only read. A `lean` one gets no plots, and loses its checkpoint when the run has ended.
    """

    def __init__(self, path: Path, settings: Settings, fingerprint: str | None = None, lean: bool = False) -> None:
        self.path, self.settings, self.lean = path, settings, lean
        self._identity = json.loads(json.dumps(asdict(settings))) | {"data": fingerprint} if fingerprint else {}

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Hold the folder, which must be new, empty or this very run's, against other processes."""
        self._refuse_if_foreign()  # Before locking too, so that no lock file lands in a stranger's folder.
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            # The operating system holds the lock, so a killed process leaves none behind.
            lock = FileLock(self.path / LOCK).acquire(timeout=0)
        except Timeout:
            raise BusyError(f"Another process is training in {self.path}.") from None
        with lock:
            self._refuse_if_foreign()
            if not (self.path / SETTINGS).exists():
                write_json(
                    self.path / SETTINGS,
                    {"settings": self._identity, "environment": _environment(self.settings.device)},
                )
            yield

    def environment(self) -> dict[str, Any]:
        """The versions and the hardware with which the run began."""
        return dict(read_json(self.path / SETTINGS, "Delete its folder to run it again.")["environment"])

    def _refuse_if_foreign(self) -> None:
        advice = "Choose another folder with --out."
        if self.path.exists() and not self.path.is_dir():
            raise InputError(f"{self.path} is a file. {advice}")
        names = {entry.name for entry in self.path.glob("*")} - {LOCK, SETTINGS + PARTIAL_SUFFIX}
        if not names:
            return
        if SETTINGS not in names:
            raise InputError(f"{self.path} is not empty and holds no run. {advice}")
        stored = read_json(self.path / SETTINGS, advice)["settings"]
        differences = [
            f"{name} is {stored.get(name)!r} there and {value!r} here"
            for name, value in self._identity.items()
            if stored.get(name) != value
        ]
        if any(difference.startswith("data ") for difference in differences):
            advice += " If the problem draws its data at random, give it a seed."
        if differences:
            raise InputError(f"{self.path} holds another run: {'; '.join(differences)}. {advice}")

    def save_checkpoint(self, state: dict[str, Any], metrics: list[Row]) -> None:
        # Through a Python file, so that a full disk is an OSError.
        with replacing(self.path / CHECKPOINT) as partial, partial.open("wb") as file:
            torch.save({VERSION_KEY: FORMAT_VERSION, "metrics": metrics, **state}, file)

    def restore(self, load: Callable[[dict[str, Any]], None]) -> list[Row]:
        """Hand the checkpoint, if there is one, to `load`, and return the metrics up to it."""
        path, advice = self.path / CHECKPOINT, "Delete it to start this run again."
        if not path.exists():
            return []
        try:
            state = torch.load(path, map_location="cpu", weights_only=True)
        except Exception as error:  # The type depends on where the damage is.
            raise InputError(f"{path} is damaged, or holds more than tensors and numbers. {advice}") from error
        metrics: list[Row] = versioned(state, path, advice)["metrics"]
        try:
            load(state)
        except (ValueError, RuntimeError) as error:
            cause = " ".join(str(error).split())
            raise InputError(f"{path} no longer fits the model or the method ({cause}). {advice}") from error
        return metrics

    def save_metrics(self, metrics: list[Row]) -> None:
        text = io.StringIO()
        writer = csv.DictWriter(text, list(dict.fromkeys(name for row in metrics for name in row)))
        writer.writeheader()
        writer.writerows(metrics)
        write_text(self.path / METRICS, text.getvalue())

    def save_result(self, metrics: list[Row], divergence: str | None) -> Result:
        """Write the plots and then `result.json`, whose presence says that the run has ended."""
        result = Result(self.settings, self.path, metrics, divergence)
        self.save_metrics(metrics)
        if not self.lean:
            from kfac_analysis.training.plots import plot_losses  # Slow to import; errors should not wait.

            plot_losses([result], ["epoch"], self.path / "loss-epochs.png")
            plot_losses([result], ["seconds"], self.path / "loss-seconds.png")
        # JSON has no NaN or infinity, so those travel as the strings that `float` reads.
        rows = [{name: x if math.isfinite(x) else str(x) for name, x in row.items()} for row in metrics]
        status = "diverged" if divergence else "finished"
        write_json(self.path / RESULT, {"status": status, "divergence": divergence, "metrics": rows})
        if self.lean:
            (self.path / CHECKPOINT).unlink(missing_ok=True)
        return result

    def load_result(self) -> Result | None:
        if not (self.path / RESULT).exists():
            return None
        self._refuse_if_foreign()
        stored = read_json(self.path / RESULT, "Delete it to have it written again.")
        rows = [{k: float(x) if isinstance(x, str) else x for k, x in row.items()} for row in stored["metrics"]]
        return Result(self.settings, self.path, rows, stored["divergence"])


def _processor() -> str:
    described = Path("/proc/cpuinfo")  # On Linux, `platform` knows the architecture alone.
    named = re.search(r"model name\s*: (.*)", described.read_text()) if described.exists() else None
    return named[1] if named else platform.processor()


def _environment(device: str) -> dict[str, object]:
    return {
        "kfac_family": kfac_family.__version__,
        "torch": torch.__version__,
        "python": platform.python_version(),
        "platform": platform.platform(),
        "hardware": _processor() if device == "cpu" else torch.cuda.get_device_name(device),
        "threads": torch.get_num_threads(),
    }
