"""A fit's files, summary, plots and cross-check. If one of them fails, the others still appear."""

import os
import secrets
import sys
import tempfile
import traceback
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import gibbs_jax as gj
from gibbs_jax.cli.inputs import data_file, program_file
from gibbs_jax.cli.messages import BAD_INPUT, FLAGS, INTERRUPTED, explained, tell
from gibbs_jax.diagnostics import plot_path
from gibbs_jax.diagnostics.plots import KINDS
from gibbs_jax.errors import Message, spelled
from gibbs_jax.host import finishing
from gibbs_jax.storage.atomic import check_writable, replacing

if TYPE_CHECKING:
    from matplotlib.figure import Figure

EXIT_STATUS = {"passed": 0, "failed": 1, "inconclusive": 3}
DOTS_PER_INCH = 110
CROSS_CHECK_SEED = 2**32  # Beyond every --seed, so that NUTS shares no noise with the fit.

PLOTS = (*KINDS, "path", "predictive", "cross_check")
FITS = {"--save", "--checkpoint", "FIT"}


def deliver(
    fit: "gj.Fit", options: Namespace, save: Path | None = None, checkpoint: Path | None = None
) -> int:
    """Write the fit to its files, then all that the options ask for. Gives the status."""
    is_saved = options.command == "summary"
    is_cut_short = fit.interrupted and not is_saved
    status, failed = INTERRUPTED if is_cut_short else 0, []

    @contextmanager
    def attempt(output: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            failed.append(output)
            tell(f"gibbs-jax: {output} failed. {explained(error, options.model)}")
            if options.debug:
                traceback.print_exception(error)

    is_done = False
    try:
        with finishing():
            # A checkpoint is written once more, as the run goes on if it could not be updated.
            for path in dict.fromkeys(filter(None, (save, checkpoint))):
                with attempt("Saving"):
                    _save(fit, path, checkpoint)
                    is_saved = True
                    tell(f"Wrote {path}")
        if options.csv:
            with attempt("--csv"):
                fit.to_csv(options.csv, options.sites)
                tell(f"Wrote {options.csv}")
        if options.coda:
            with attempt("--coda"):
                index, *chains = fit.to_coda(options.coda, options.sites)
                tell(f"Wrote {index} and {len(chains)} chain files")
        with attempt("The summary"):
            show(_summary(fit, options))
        if options.plots and not is_cut_short:
            with attempt("--plots"):
                names = [_write(*each, options.plots) for each in _plots(fit, options)]
                tell(f"Wrote {', '.join(names)} in {options.plots}")
        if options.cross_check and not is_cut_short:
            with attempt("--cross-check"):
                status = _cross_check(fit, options)
        is_done = not failed
    finally:  # After Ctrl-C too.
        if not (is_done or is_saved):
            with finishing():
                _rescue(fit)
    return BAD_INPUT if failed else status


def _save(fit: "gj.Fit", path: Path, checkpoint: Path | None) -> None:
    if checkpoint is None or _identity(path) != _identity(checkpoint):
        return fit.save(path)
    from gibbs_jax.driver.checkpoints import Checkpoint

    Checkpoint(path).update(fit)  # Another command may have the same one.


def _summary(fit: "gj.Fit", options: Namespace) -> str:
    """A fit from Python may have running summaries beside its draws, or in their place."""
    is_stored = fit.draws or not fit.running
    tables: list[Any] = [fit.summary(options.sites, relabel=options.relabel)] if is_stored else []
    tables += [fit.running] if fit.running else []
    texts = [x.to_text(max_rows=None) if options.all_rows else x.to_text() for x in tables]
    return Message.lines(texts, "\n\n")


def show(text: str) -> None:
    try:
        print(spelled(text, FLAGS), flush=True)
    except BrokenPipeError:  # The reader, such as `head`, has what it wants.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _plots(fit: "gj.Fit", options: Namespace) -> Iterator[tuple[str, "Figure"]]:
    for kind in KINDS:
        yield kind, fit.plot(kind, options.sites)
    if fit.sampler is None:
        tell("No predictive.png: it needs the model. Name that after FIT.")
        return
    import jax

    from gibbs_jax.derive.sampler import DerivedSampler

    assert isinstance(fit.sampler, DerivedSampler)
    with jax.enable_x64(fit.dtype.itemsize == 8):
        updates = [site for block in fit.sampler.plan for site in block.sites]
    shown = fit.draws.keys() - fit.labels.hidden
    scalars = {site for site in updates if site in shown and fit.draws[site].ndim == 2}
    if fit.thinning == 1 and len(updates) == 2 and len(scalars) == 2:
        yield "path", plot_path(fit.draws, updates)
    try:
        yield "predictive", fit.plot("predictive")
    except ValueError as error:  # Not every model can be simulated, nor every site was kept.
        tell(f"No predictive.png: {spelled(error, FLAGS)}")


def _write(name: str, figure: "Figure", folder: Path) -> str:
    with replacing(folder / f"{name}.png") as file:
        figure.savefig(file, format="png", dpi=DOTS_PER_INCH)
    return f"{name}.png"


def _cross_check(fit: "gj.Fit", options: Namespace) -> int:
    assert fit.model is not None
    report = gj.cross_check(CROSS_CHECK_SEED + options.seed, fit.model, fit.data, fit)
    show(f"\n{report}")
    if options.plots and report.nuts_draws:
        _write("cross_check", report.plot(), options.plots)
    return EXIT_STATUS[report.verdict]


def _rescue(fit: "gj.Fit") -> None:
    """Save the draws wherever there is room."""
    for folder in (Path.cwd(), Path(tempfile.gettempdir()), Path.home()):
        path = folder / f"gibbs-jax-{secrets.token_hex(4)}.npz"
        with suppress(OSError):
            fit.save(path)
            return tell(f"No draw is lost: the fit is in {path}, for gibbs-jax summary.")
    tell("gibbs-jax: no folder had room for the fit. The same command repeats its draws.")


def check_paths(options: Namespace, chains: int) -> None:
    inputs = {
        "the data file": options.data and data_file(options),
        "the model's file": options.model and program_file(options.model),
        "the file of --inits": options.inits,
        "FIT": options.fit,
        "the file of --new": options.new,
        "the file of --minus": options.minus,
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
