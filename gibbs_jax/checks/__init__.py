"""Checks of a sampler against NumPyro's own reading of the model."""

from gibbs_jax.checks.calibration import Calibration, calibrate
from gibbs_jax.checks.conditional import check_conditional
from gibbs_jax.checks.cross import CrossCheck, cross_check
from gibbs_jax.checks.geweke import check_joint, check_rule
from gibbs_jax.checks.nuts import NutsRun, run_nuts
from gibbs_jax.checks.report import Discrepancy, Report

__all__ = [
    "Calibration",
    "CrossCheck",
    "Discrepancy",
    "NutsRun",
    "Report",
    "calibrate",
    "check_conditional",
    "check_joint",
    "check_rule",
    "cross_check",
    "run_nuts",
]
