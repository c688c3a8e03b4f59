"""A problem is a workload's name, or the absolute path of a case's folder."""

import json
import runpy
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np


class Problem(NamedTuple):
    model: Callable[..., None]
    data: dict[str, Any]
    monitored: list[str]


def is_case(problem: str) -> bool:
    return Path(problem).is_absolute()


def reference(case: str) -> dict[str, dict[str, float]]:
    """The mean, sd and Monte Carlo error of a case's parameters, named like `beta[0,1]`."""
    return json.loads(Path(case, "reference.json").read_bytes())["parameters"]


def load(problem: str, scale: float, seed: int) -> Problem:
    if not is_case(problem):
        from field_spellings import SPELLINGS
        from field_workloads import FIELD
        from workloads import WORKLOADS

        build = (WORKLOADS | FIELD | SPELLINGS)[problem]
        return Problem(*build(np.random.default_rng(seed), scale))
    data = json.loads(Path(problem, "data.json").read_bytes())
    sites = dict.fromkeys(name.partition("[")[0] for name in reference(problem))
    model = runpy.run_path(str(Path(problem, "model.py")))["model"]
    return Problem(model, {name: _array(value) for name, value in data.items()}, list(sites))


def _array(value: Any) -> Any:
    if not isinstance(value, list):
        return value
    array = np.array(value)
    return array.astype(float) if array.dtype == object else array  # null becomes NaN


def monitored_columns(problem: str, draws: dict[str, np.ndarray]) -> np.ndarray:
    """Draws as (chain, draw, element): in the reference's order, or that of the sites' names."""
    if not is_case(problem):
        sites = [draws[name] for name in sorted(draws)]
        return np.concatenate([site.reshape(*site.shape[:2], -1) for site in sites], axis=2)
    columns = []
    for name in reference(problem):
        site, _, index = name.rstrip("]").partition("[")
        columns.append(draws[site][:, :, *(int(i) for i in index.split(",") if i)])
    return np.stack(columns, axis=2)
