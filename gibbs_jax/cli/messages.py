"""What the command says besides its results. The library's messages are put in terms of flags."""

import re
import shlex
import sys
import traceback
from typing import Any

from gibbs_jax.cli.options import MODEL_OPTIONS, flag, model_file
from gibbs_jax.models import READY

BAD_INPUT, INTERRUPTED = 2, 130

_FLAGS = {
    **{f"{name}=": flag(name) for name in MODEL_OPTIONS},
    "drop_missing=True": "--drop-missing",
    "priors names": "--prior names",
    "num_samples": "--draws",
    "num_warmup": "--warmup",
    "num_chains": "--chains",
    "the key was": "--seed was",
    "`thinning`": "--thinning",
    "`keep`": "--keep",
    "keep=": "--keep",
    "keep names": "--keep names",
    "fit.plot()": "--plots",
    "fit.summary()": "the summary",
    "`load`": "gibbs-jax summary",
    "`model`": "MODEL",
    "`to_csv`": "--csv",
}
# The user's own text stays as it is: what is quoted, paths, and assignments such as df=7.
_PHRASE = re.compile(
    rf"(?<![\w'/=])(?:'[^'\n]*'|{'|'.join(map(re.escape, _FLAGS))})(?=[.,:;]?(?:\s|$))"
)


def tell(text: str) -> None:
    print(text, file=sys.stderr)


def reworded(message: str) -> str:
    return _PHRASE.sub(lambda match: _FLAGS.get(match[0], match[0]), message)


def explained(error: BaseException, model: str | None = None) -> str:
    """The error's message, with the line of the user's model that it came from, if any."""
    if isinstance(error, OSError):
        cause = error.strerror or str(error).rstrip(".")
        return f"{error.filename}: {cause}." if error.filename else f"{cause}."
    is_ours = isinstance(error, ValueError) and not type(error).__module__.startswith("jax")
    message = reworded(str(error)) if is_ours else f"{type(error).__name__}: {error}"
    notes = [note for note in getattr(error, "__notes__", ()) if "JAX_TRACEBACK" not in note]
    message = "\n".join([message, *notes])
    if model is None or (file := model_file(model)) is None:
        return message
    frames = traceback.extract_tb(error.__traceback__)
    lines = [frame.lineno for frame in frames if frame.filename == str(file.resolve())]
    return f"{file.name}, line {lines[-1]}: {message}" if lines else message


def model_list() -> str:
    """Each ready model, and the options with which its example runs."""

    def option(name: str, value: Any) -> str:
        words = ["--column", f"y={value}"] if name == "y" else [flag(name), str(value)]
        return shlex.join(words)

    width = max(map(len, READY)) + 2
    entries = [
        f"{name:{width}}{ready.description}\n"
        f"{'':{width}}{' '.join(option(*item) for item in ready.example.items())}"
        for name, ready in READY.items()
    ]
    closing = "Under each model are the options that `gibbs-jax sample MODEL example` uses."
    return "\n".join([*entries, "", closing])
