"""Wrote the catalogue's checkpoints. It runs only under release 0.1.0, whose format they record.

With that release's source in RELEASE: `PYTHONPATH=RELEASE:RELEASE/layers:tests python -P -m loops.write_catalogue`.
"""

import torch

import kfac_family as kf
from loops.catalogue import CASES, FILE, CaseRun


def stored_case(case):
    run = CaseRun(case)
    if case.warm_start:
        run.optimizer.warm_start([run.closure(index) for index in (30, 31)])
    state = run.train(range(case.steps)).state()
    return {"state": state, "later weights": run.later_weights()}


if __name__ == "__main__":
    if kf.__version__ != "0.1.0" or hasattr(kf, "as_mean"):  # a name that came after the release
        raise SystemExit(f"{kf.__file__} is not release 0.1.0.")
    exported = {name: getattr(kf, name) for name in kf.__all__}
    parts = [name for name, value in exported.items() if isinstance(value, type) and issubclass(value, kf.Part)]
    cases = {name: stored_case(case) for name, case in CASES.items()}
    torch.save({"parts": parts, "methods": list(kf.METHODS), "cases": cases}, FILE)
