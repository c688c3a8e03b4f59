"""A run's checkpoint: a saved fit that is replaced as the run goes on."""

import math
import numbers
import time
import warnings
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from gibbs_jax.driver.fingerprint import difference, prober
from gibbs_jax.driver.processes import Team
from gibbs_jax.engine.tracing import Chain
from gibbs_jax.errors import Message
from gibbs_jax.fit import Fit
from gibbs_jax.storage import FileError, MismatchError
from gibbs_jax.storage.atomic import PathLike, check_writable
from gibbs_jax.storage.fits import read_fit, warn_about_unsaved, write_fit

# Each write is larger than the last, so at fixed intervals their cost would grow quadratically.
MAX_SHARE = 0.05  # of the run's time
_UNTOUCHED = "The file is untouched. To start afresh, delete it or name another checkpoint."


def check_checkpoint(path: Any, seconds: Any) -> None:
    if path is not None and not isinstance(path, str) and not hasattr(path, "__fspath__"):
        raise TypeError(f"checkpoint must be the path of a file, not {path!r}.")
    if isinstance(seconds, bool) or not isinstance(seconds, numbers.Real):
        raise TypeError(f"checkpoint_seconds must be a number, not {seconds!r}.")
    if not 0 <= float(seconds) <= math.inf:
        raise ValueError(f"checkpoint_seconds must be 0 or more, not {seconds}.")


class Checkpoint:
    """Of several processes, all read the file and the leading one writes it."""

    def __init__(self, path: PathLike, seconds: float, team: Team, chain: Chain) -> None:
        self._chain = chain
        self._seen: tuple[int, int] | None = None
        # A step or a notebook may change the working directory during the run.
        self._path, self._seconds, self._team = Path(path).expanduser().absolute(), seconds, team
        self._due = time.monotonic() + seconds
        self._written: tuple[int, bool] | None = None
        self._has_failed = False

    def resumed(self, fit: Fit) -> Fit:
        """`fit`, or the same run from the file if that has come further."""
        self._seen = self._stamp()
        if self._team.decide(self._seen is not None):
            saved = self._read(fit)
            if saved.iterations >= fit.iterations:
                self._written = saved.iterations, saved.interrupted
                progress = "draws", "running", "last_state", "chain_keys", "iterations", "seconds"
                fit = replace(fit, **{name: getattr(saved, name) for name in progress})
        if self._team.leads and fit.num_samples < fit.num_requested:
            check_writable(self._path)
            warn_about_unsaved(fit, stacklevel=4)
        return fit

    def write_if_due(self, snapshot: Callable[[], Fit]) -> None:
        if self._team.decide(time.monotonic() >= self._due):
            began = time.monotonic()
            self.write(snapshot())
            now = time.monotonic()
            self._due = now + max(self._seconds, (now - began) * (1 / MAX_SHARE - 1))

    def write(self, fit: Fit) -> None:
        """A full disk must not end the run, whose draws are still in memory."""
        if not self._team.leads or self._written == (fit.iterations, fit.interrupted):
            return
        try:
            if self._stamp() not in (None, self._seen):  # Another run may have taken the name.
                self._read(fit)
            write_fit(fit, self._path)
            self._seen = self._stamp()
        except (OSError, FileError, MismatchError) as error:
            cause = str(getattr(error, "strerror", None) or error).removesuffix(_UNTOUCHED)
            if not (self._has_failed and fit.interrupted):
                warnings.warn(
                    f"The checkpoint was not updated. {cause.rstrip('. ')}. The file is as it "
                    "was, and no draw is lost: `fit.save` can write them elsewhere.",
                    stacklevel=2,
                )
            self._has_failed = True
        else:
            self._written, self._has_failed = (fit.iterations, fit.interrupted), False

    def _stamp(self) -> tuple[int, int] | None:
        """None where there is nothing to lose."""
        if not self._path.is_file() or not (status := self._path.stat()).st_size:
            return None
        return status.st_ino, status.st_mtime_ns

    def _read(self, fit: Fit) -> Fit:
        try:
            saved = read_fit(self._path)
        except FileError as error:
            raise FileError(f"{error} {_UNTOUCHED}") from error
        if cause := _other_run(saved, fit, self._chain):
            raise MismatchError(
                Message("{} holds another run: {}. {}", self._path, cause, _UNTOUCHED)
            )
        if saved.iterations > fit.num_warmup + fit.num_requested * fit.thinning:
            raise MismatchError(
                Message(
                    "{} has gone past the {:,} draws a chain asked for: it holds {:,}. Ask for "
                    "more, or read it with {`load`}. {}",
                    self._path,
                    fit.num_requested,
                    saved.num_samples,
                    _UNTOUCHED,
                )
            )
        return saved


def _other_run(saved: Fit, fit: Fit, chain: Chain) -> str | None:
    """Why `saved` is no earlier or later stage of the run that `fit` is a stage of."""
    if saved.recipe is None:
        return "it does not say how it was made"
    assert fit.recipe is not None and fit.sampler is not None
    old, new = _options(saved), _options(fit)
    if changed := [
        Message("{" + k + "} was {}, but is now {}", old[k], new[k])
        for k in old
        if old[k] != new[k]
    ]:
        return Message.lines(changed, "; ")
    parts = ["model", "plan", "sweep", "warm-up", "values", "start"]
    probe = prober(fit.sampler, chain, saved)
    return difference(saved.recipe.fingerprint, fit.recipe.fingerprint, probe, parts)


def _options(fit: Fit) -> dict[str, Any]:
    assert fit.recipe is not None
    names = "num_chains", "num_warmup", "thinning", "dtype", "superchains"
    return {name: getattr(fit, name) for name in names} | {
        "the key": f"{fit.recipe.key_impl or ''}{fit.recipe.key.tolist()}",
        "keep": sorted(fit.draws),
        "running": sorted(fit.running or ()),
    }
