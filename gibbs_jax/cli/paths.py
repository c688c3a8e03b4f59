"""Checks, before any sampling, that the outputs can be written and will replace no input."""

from argparse import Namespace
from pathlib import Path

from gibbs_jax.cli.inputs import data_file
from gibbs_jax.cli.options import model_file
from gibbs_jax.diagnostics.plots import KINDS
from gibbs_jax.storage.atomic import check_writable

PLOTS = (*KINDS, "path", "predictive", "cross_check")
FITS = {"--save", "--checkpoint", "FIT"}


def check_paths(options: Namespace, chains: int) -> None:
    inputs = {
        "the data file": options.data and data_file(options),
        "the model's file": options.model and model_file(options.model),
        "FIT": options.fit,
    }
    taken = {_identity(path): name for name, path in inputs.items() if path}
    outputs = _outputs(options, chains)
    for option, path in outputs:
        other = taken.setdefault(_identity(path), option)
        if other != option and not {option, other} <= FITS:
            raise ValueError(f"{option} would write {path}, which is {other}. Name another file.")
    if options.plots:
        options.plots.mkdir(parents=True, exist_ok=True)
    for _, path in outputs:
        check_writable(path)


def _outputs(options: Namespace, chains: int) -> list[tuple[str, Path]]:
    named = {"--save": options.save, "--checkpoint": options.checkpoint, "--csv": options.csv}
    outputs = [(option, path) for option, path in named.items() if path]
    if options.coda:
        from gibbs_jax.interop.tables import coda_paths

        outputs += [("--coda", path) for path in coda_paths(options.coda, chains)]
    if options.plots:
        outputs += [("--plots", options.plots / f"{name}.png") for name in PLOTS]
    return outputs


def _identity(path: Path) -> object:
    """The same for two names of one file: links, or spellings on a disk that ignores case."""
    return (path.stat().st_dev, path.stat().st_ino) if path.exists() else path.resolve()
