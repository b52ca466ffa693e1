"""Problems, training runs, curvature analysis and the command line of kfac-family."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from kfac_analysis.comparison.compare import compare as compare
    from kfac_analysis.comparison.problem import compare_problem as compare_problem
    from kfac_analysis.convergence.quadratics import quadratic as quadratic
    from kfac_analysis.convergence.study import study as study
    from kfac_analysis.convergence.sweeps import convergence_study as convergence_study
    from kfac_analysis.convergence.tracker import Tracker as Tracker
    from kfac_analysis.errors import InputError as InputError
    from kfac_analysis.experiments.folder import Outcome as Outcome
    from kfac_analysis.experiments.merging import merge_experiments as merge_experiments
    from kfac_analysis.experiments.report import report_experiment as report_experiment
    from kfac_analysis.experiments.runner import run_experiment as run_experiment
    from kfac_analysis.problems import PROBLEMS as PROBLEMS
    from kfac_analysis.problems import Examples as Examples
    from kfac_analysis.problems import Problem as Problem
    from kfac_analysis.reporting.estimate import Estimate as Estimate
    from kfac_analysis.reporting.report import Report as Report
    from kfac_analysis.reporting.table import Table as Table
    from kfac_analysis.training.demo import demo as demo
    from kfac_analysis.training.methods import METHODS as METHODS
    from kfac_analysis.training.result import Result as Result
    from kfac_analysis.training.run import train as train

# Each name is imported on first use, so that `kfac-family --help` does not wait for torch.
_MODULE_OF = {
    "InputError": "errors",
    "PROBLEMS": "problems",
    "Examples": "problems",
    "Problem": "problems",
    "demo": "training.demo",
    "METHODS": "training.methods",
    "Result": "training.result",
    "train": "training.run",
    "run_experiment": "experiments.runner",
    "Outcome": "experiments.folder",
    "merge_experiments": "experiments.merging",
    "report_experiment": "experiments.report",
    "compare": "comparison.compare",
    "compare_problem": "comparison.problem",
    "quadratic": "convergence.quadratics",
    "study": "convergence.study",
    "convergence_study": "convergence.sweeps",
    "Tracker": "convergence.tracker",
    "Estimate": "reporting.estimate",
    "Report": "reporting.report",
    "Table": "reporting.table",
}
__all__ = list(_MODULE_OF)


def __getattr__(name: str) -> object:
    if name not in _MODULE_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULE_OF[name]}"), name)
