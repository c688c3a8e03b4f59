"""Composing steps and running chains of them."""

from gibbs_jax.engine.chains import run
from gibbs_jax.engine.sampler import Sampler
from gibbs_jax.engine.step import Doubt, Key, State, Step
from gibbs_jax.engine.sweep import Sweep, compose

__all__ = ["Doubt", "Key", "Sampler", "State", "Step", "Sweep", "compose", "run"]
