"""The commands that predict from saved fits, score them and compare them."""

import csv
import io
import shlex
from argparse import Namespace
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

import gibbs_jax as gj
from gibbs_jax.cli.inputs import Problem, new_data
from gibbs_jax.cli.messages import tell
from gibbs_jax.cli.options import model_parser
from gibbs_jax.cli.outputs import check_paths, show
from gibbs_jax.cli.saved import open_fit, with_model
from gibbs_jax.diagnostics.elements import element_names, over_blocks
from gibbs_jax.diagnostics.summary import MAX_ROWS, as_cells
from gibbs_jax.diagnostics.tables import as_plain_text, shortened
from gibbs_jax.interop.tables import as_text_cell
from gibbs_jax.labels import Labels
from gibbs_jax.partials import bound_arguments
from gibbs_jax.storage.atomic import replacing

QUANTILES = {"2.5%": 0.025, "50%": 0.5, "97.5%": 0.975}
COLUMNS = ("mean", "sd", *QUANTILES)
VALUES, LEAST_DRAWS = 2**25, 400  # By default, about so many values are simulated.


def predict(options: Namespace) -> int:
    fit, problem = _loaded(options)
    paths = options.new, options.minus
    new, minus = (None if path is None else new_data(options, problem, path) for path in paths)
    levels = fit.model.levels if isinstance(fit.model, gj.models.ReadyModel) else ()
    arrays = bound_arguments(fit.model) | fit.data if new is None else new
    size = max((np.size(arrays[name]) for name in arrays), default=1)
    settings = {
        "sites": options.sites,
        "groups": not options.no_groups,
        "new_levels": options.new_levels,
        "redraw": [] if options.redraw == ["none"] else options.redraw,
        "draws": options.draws or max(LEAST_DRAWS, VALUES // max(size, 1)),
    }
    if options.minus:
        title, found = "Differences", fit.contrast(options.seed, new, minus, **settings)
    else:
        expected = options.expected_values or bool(levels)  # Codes of categories have no mean.
        title = "Chances" if levels else "Expected values" if expected else "Predictions"
        found = fit.predict(options.seed, new, expected=expected, **settings)

    labels = fit.labels
    if levels:
        dims, coords = {"y": ("", "level")}, {"level": levels}
        labels = replace(labels, dims={**labels.dims, **dims}, coords={**labels.coords, **coords})
    names, table = _summarised(found, labels)
    count = len(names) if options.all_rows else MAX_ROWS
    rows = (as_cells(dict(zip(COLUMNS, row, strict=True))).values() for row in table[:count])
    cells = [[name, *row] for name, row in zip(shortened(names[:count], 48), rows, strict=True)]
    draws = np.prod(next(iter(found.values())).shape[:2])
    text = as_plain_text([f"{title}, from {draws:,} draws:", [["", *COLUMNS], *cells]])
    if count < len(names):
        text += f"\n\nShowing {count} of {len(names):,} rows. For all, use --all-rows or --csv."
    show(text)
    _write(options.csv, ["variable", *COLUMNS], names, table.T)
    return 0


def _summarised(found: Mapping[str, np.ndarray], labels: Labels) -> tuple[list[str], np.ndarray]:
    """A name and a row of `COLUMNS` for each element."""

    def statistics(series: np.ndarray) -> np.ndarray:
        pooled = series.reshape(len(series), -1)
        quantiles = np.quantile(pooled, [*QUANTILES.values()], axis=1)
        return np.array([pooled.mean(axis=1), pooled.std(axis=1), *quantiles])

    names = [x for site in found for x in element_names(site, found[site].shape[2:], labels)]
    return names, np.hstack([over_blocks(statistics, x) for x in found.values()]).T


def score(options: Namespace) -> int:
    unused = {"dic": ["by", "csv"], "evidence": ["by", "csv", "sites", "draws"]}
    for name in unused.get(options.criterion, ()):
        if getattr(options, name) is not None:
            raise ValueError(f"--{name} does not apply to --criterion {options.criterion}.")
    fit, settings = _loaded(options)[0], {"sites": options.sites, "draws": options.draws}
    if options.criterion == "evidence":
        show(gj.log_evidence(options.seed, fit).to_text())
    elif options.criterion == "dic":
        show(fit.dic(**settings).to_text())
    else:
        found = (fit.loo if options.criterion == "loo" else fit.waic)(options.by, **settings)
        show(found.to_text())
        columns = {"elpd": found.pointwise, "pareto_k": found.pareto_k, "doubtful": found.doubtful}
        columns = {name: values for name, values in columns.items() if values is not None}
        _write(options.csv, ["unit", *columns], found.units.tolist(), columns.values())
    return 0


def compare(options: Namespace) -> int:
    paths, words = options.fits, options.models or [""] * len(options.fits)
    if len(set(paths)) < max(len(paths), 2):
        raise ValueError("Name two or more different fits. For one, use gibbs-jax score.")
    if len(words) != len(paths):
        raise ValueError(f"Give --model once for each of the {len(paths)} fits, or not at all.")
    fits = {}
    for path, own in zip(paths, words, strict=True):
        model = vars(model_parser().parse_args(shlex.split(own)))
        fits[str(path)] = _loaded(Namespace(**vars(options) | model, fit=path))[0]
    settings = {name: getattr(options, name) for name in ("criterion", "by", "sites", "draws")}
    found = gj.compare(fits, **settings)
    show(found.to_text())
    frame = found.to_frame()
    _write(options.csv, ["fit", *frame], frame.index, frame.to_numpy().T)
    return 0


def _loaded(options: Namespace) -> tuple["gj.Fit", Problem]:
    fit = open_fit(options)
    check_paths(options, fit.num_chains)
    return with_model(fit, options, options.command)


def _write(
    path: Path | None, header: Sequence[str], names: Iterable[Any], columns: Iterable[Any]
) -> None:
    if path is None:
        return
    text = io.StringIO()
    first = (as_text_cell(name) if isinstance(name, str) else name for name in names)
    rows = zip(first, *(column.tolist() for column in columns), strict=True)
    csv.writer(text, lineterminator="\n").writerows([header, *rows])
    with replacing(path) as file:
        file.write(text.getvalue().encode())
    tell(f"Wrote {path}")
