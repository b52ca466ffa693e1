"""What a run's `settings.json` says of it."""

import platform
import re
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch

import kfac_family
from kfac_analysis.errors import DamageError, InputError
from kfac_analysis.problems.problem import sizes_in
from kfac_analysis.stored import VERSION_KEY, read_json, write_json
from kfac_analysis.training.settings import Settings

# Older folders do not say which optimizer a method built, so its name has to.
_FROM_TORCH = re.compile(r"sgd|adam|rmsprop|torch\.optim[.:].*")


@dataclass(frozen=True)
class Description:
    settings: Settings  # with the problem's defaults filled in
    data: str  # its fingerprint
    sizes: tuple[int, int]  # of the training and the held-out set
    environment: dict[str, Any]  # the versions and the hardware with which the run began
    version: int  # of the format
    defaults: int | None  # the `DEFAULTS_VERSION` with which it began; None for another library's optimizer

    @property
    def has_other_defaults(self) -> bool:
        return self.defaults not in (None, kfac_family.DEFAULTS_VERSION)


def describe_run(path: Path, settings: Settings, data: str, defaults: int | None) -> None:
    given = asdict(settings) | {"data": data}
    write_json(path, {"settings": given, "defaults": defaults, "environment": _environment(settings.device)})


def read_description(path: Path, advice: str = "") -> Description:
    stored = read_json(path, advice)
    try:
        given, environment = dict(stored["settings"]), stored["environment"]
        data, settings = given.pop("data"), Settings.from_json(given, stored[VERSION_KEY])
        sizes = sizes_in(data)
    except (KeyError, TypeError, ValueError) as error:
        cause = str(error).rstrip(".") if isinstance(error, InputError) else repr(error)
        raise DamageError(path, f"has no valid settings ({cause})", advice) from error
    if None in (settings.batch_size, settings.l2):
        raise DamageError(path, "lacks the batch size or the L2 coefficient", advice)
    if not isinstance(environment, dict) or any(isinstance(value, dict | list) for value in environment.values()):
        raise DamageError(path, "has no valid environment", advice)
    defaults = stored.get("defaults", None if _FROM_TORCH.fullmatch(settings.method) else 1)
    if defaults is not None and (type(defaults) is not int or defaults < 1):
        raise DamageError(path, "has no valid version of the defaults", advice)
    return Description(settings, data, sizes, environment, stored[VERSION_KEY], defaults)


def other_defaults(found: int | None, wanted: int) -> str:
    return f"holds a run that began with version {found} of the methods' defaults, not version {wanted}"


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
