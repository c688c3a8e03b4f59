"""Telling whether a model and its sampler are those that made a fit.

Outlines see every change, but can be compared only under the same software. Under other software,
probes decide.
"""

from gibbs_jax.driver.fingerprint.comparison import (
    difference,
    model_has_changed,
    prober,
    take_fingerprint,
)

__all__ = ["difference", "model_has_changed", "prober", "take_fingerprint"]
