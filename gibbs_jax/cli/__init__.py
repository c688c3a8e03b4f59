"""The `gibbs-jax` command. Nothing heavy is imported until the options have been read."""

import sys
import traceback
import warnings
from collections.abc import Sequence
from pathlib import Path

from gibbs_jax.cli.options import parser

BAD_INPUT, INTERRUPTED = 2, 130


def main(arguments: Sequence[str] | None = None) -> int:
    options = parser().parse_args(arguments)
    try:
        from gibbs_jax.cli.sampling import sample_command

        with warnings.catch_warnings():
            warnings.showwarning = lambda text, *_, **__: print(f"Warning: {text}", file=sys.stderr)
            return sample_command(options)
    except KeyboardInterrupt:
        return INTERRUPTED
    except Exception as error:
        if options.debug:
            raise
        print(f"gibbs-jax: {_explained(error, options.model)}", file=sys.stderr)
        return BAD_INPUT


def _explained(error: Exception, model: str) -> str:
    """The error's message, with the line of the user's model that it came from, if any."""
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}."
    message = str(error) if type(error) is ValueError else f"{type(error).__name__}: {error}"
    file = Path(model.rpartition(":")[0] or model).resolve()
    lines = [f.lineno for f in traceback.extract_tb(error.__traceback__) if f.filename == str(file)]
    return f"{file.name}, line {lines[-1]}: {message}" if lines else message
