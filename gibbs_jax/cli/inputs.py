"""The model and its data, from the command's options."""

import inspect
import json
import runpy
import shlex
import sys
from argparse import Namespace
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from gibbs_jax import bugs, models
from gibbs_jax.cli.messages import tell
from gibbs_jax.cli.options import ENCODING, MODEL_OPTIONS, flag, model_file
from gibbs_jax.errors import Message, ModelError
from gibbs_jax.tables.cells import Role, folded
from gibbs_jax.tables.files import Contents, from_json, read_data

Model = Callable[..., Any]

VARIANCE_GUESS = ("n_0", "s2_0")
REQUIRED = inspect.Parameter.empty


class Problem(NamedTuple):
    """What to sample, a line that says so, and the line of the file for each value of a column."""

    model: Model
    data: dict[str, Any]
    description: str
    rows: np.ndarray | None = None
    roles: Mapping[str, Role] | None = None  # What a ready model's columns turned out to hold.

    @contextmanager
    def naming_rows(self) -> Iterator[None]:
        """Add the file's row to an error about one element, which is all that a model knows of."""
        try:
            yield
        except ModelError as error:
            rows = () if self.rows is None else self.rows
            if len(error.element) == 1 and error.element[0] < len(rows):
                where = "{}\nIn a column, that place is row {} of the file."
                error.args = (Message(where, error.args[0], rows[error.element[0]]),)
            raise


def data_file(options: Namespace) -> Path:
    return models.example_path(options.model) if _is_example(options) else Path(options.data)


def program_file(name: str) -> Path | None:
    """The file that holds a model, unless it is a ready one."""
    return Path(name) if _is_bugs(name) else model_file(name)


def load_model(name: str) -> Model:
    """A ready model's function, or `file.py:function`. A file alone means its function `model`."""
    file = model_file(name)
    if _is_bugs(name):
        return bugs.read(name)
    if file is None:
        if name in models.READY:
            return getattr(models, name)
        raise ValueError(
            f"There is no ready model {name!r}. Choose from {', '.join(models.READY)}, "
            "or name a BUGS file, or a NumPyro model as file.py:function."
        )
    function = "model" if name.endswith(".py") else name.rpartition(":")[2]
    path = file.resolve(strict=True)
    sys.path.insert(0, str(path.parent))  # as for a script, so that it can import its neighbours
    import jax

    with jax.enable_x64(True):  # Arrays that the file makes as it loads must be float64 too.
        namespace = runpy.run_path(str(path))
    if not callable(namespace.get(function)):
        defined = [key for key, value in namespace.items() if inspect.isfunction(value)]
        raise ValueError(
            f"{file} defines no function {function!r}. It has: {', '.join(defined) or 'none'}."
        )
    return namespace[function]


def load_problem(options: Namespace) -> Problem:
    function = load_model(options.model)
    if _is_bugs(options.model):
        return _from_bugs(function, options)
    is_plain = options.model not in models.READY or models.READY[options.model].kind == "plain"
    return (_plain if is_plain else _built)(function, options)


def given_arguments(options: Namespace) -> dict[str, Any]:
    """The arguments of the model that are given by flags."""
    given = {name: x for name in MODEL_OPTIONS if (x := getattr(options, name)) is not None}
    given |= {"priors": dict(options.prior)} if options.prior else {}
    return given | ({"drop_missing": True} if options.drop_missing else {})


def model_words(options: Namespace) -> str:
    """The part of the command that names the model and its data, to be typed again."""
    words = [options.model, options.data]
    for name in [*MODEL_OPTIONS, "decimal"]:
        words += [f"{flag(name)}={x}"] if (x := getattr(options, name)) is not None else []
    words += [f"--column={name}={column}" for name, column in options.column]
    words += [f"--prior={name}={prior}" for name, prior in options.prior]
    words += [f"--set={name}={json.dumps(value)}" for name, value in options.set]
    words += [f"--text={name}" for name in options.text]
    words += [f"--encoding={options.encoding}"] * (options.encoding != ENCODING)
    words += ["--drop-missing"] * options.drop_missing
    return shlex.join(words)


def starts(options: Namespace) -> dict[str, Any]:
    given = bugs.read_data(options.inits) if options.inits else {}
    return given | {site: np.asarray(value) for site, value in options.start}


def _is_bugs(name: str) -> bool:
    """Such files have many endings, so any file is one unless it is Python."""
    is_other = name in models.READY or model_file(name) is not None
    return not is_other and (Path(name).is_file() or bool(Path(name).suffix))


def _from_bugs(model: Any, options: Namespace) -> Problem:
    names = sorted(model.names)
    (given, renamed), path = _numeric_arguments(options, names), Path(options.data)
    data = bugs.read_data(path, encoding=options.encoding, decimal=options.decimal)
    if absent := [column for column in renamed.values() if column not in data]:
        raise ValueError(f"{path} has no column {absent[0]!r}. It has: {', '.join(data)}.")
    data |= {name: data.pop(column) for name, column in renamed.items()} | given
    _print_notes([name for name in data if name not in names])
    return Problem(model, data, _describe({k: x for k, x in data.items() if k in names}))


def _plain(model: Model, options: Namespace) -> Problem:
    """A NumPyro model takes the file's columns by name, unless an option gives the argument."""
    parameters = _parameters(model)
    names = [*parameters, *(VARIANCE_GUESS if options.model == "normal" else ())]
    given, renamed = _numeric_arguments(options, names)
    column_of = {name: renamed.get(name, name) for name in names}
    contents = _read(options, lambda _: dict.fromkeys(column_of.values(), "number"))
    data = {n: contents.values[c] for n, c in column_of.items() if c in contents.values} | given

    # A model written as f(x, y=None) would sample its prior if a misspelt y were passed over.
    none_is_needed = contents.unused and options.model not in models.READY
    for name, default in parameters.items():
        is_needed = name in renamed or default is REQUIRED or (default is None and none_is_needed)
        if name not in data and is_needed:
            raise ValueError(
                f"{_lacking(options, column_of[name], contents)} Pass --column {name}=COLUMN, "
                f"or --set {name}={'null' if default is None else 'VALUE'}."
            )
    if options.model == "normal":
        data = _example_arguments(options) | _with_variance_prior(data)
    _print_notes(contents.unused, *contents.notes)
    shown = data if options.model in models.READY else parameters | data
    return Problem(model, data, _describe(shown), contents.rows)


def _built(build: Model, options: Namespace) -> Problem:
    """A ready model that is built from a table, and a formula or the name of a column."""
    first, _, *keywords = _parameters(build)
    given = _checked_arguments(options, [first, *keywords])
    for name, column in options.column:
        if (name, first) != ("y", "y"):
            way = "takes only --column y=COLUMN" if first == "y" else "names columns in --formula"
            raise ValueError(f"--column {name}={column} does not apply: {options.model} {way}.")
        given["y"] = column
    given = _example_arguments(options) | given
    if first == "formula" and first not in given:
        raise ValueError(f"{options.model} needs a formula, such as --formula 'y ~ x'.")
    what = given.pop(first, "y")

    def wanted(header: list[str]) -> dict[str, Role]:
        roles: dict[Any, Role] = {**models.columns(what, header, model=options.model, **given)}
        if roles.get(time := given.get("time")) == "either":
            roles[time] = "time"
        text = set(map(folded, options.text))
        return {name: "text" if folded(name) in text else role for name, role in roles.items()}

    contents = _read(options, wanted)
    if contents.missing:
        way_out = "Name one with --column y=COLUMN." if contents.missing[0] == what else ""
        raise ValueError(f"{_lacking(options, contents.missing[0], contents)} {way_out}".strip())
    if idle := [name for name in options.text if folded(name) not in map(folded, contents.values)]:
        raise ValueError(f"--text {idle[0]}: the model reads only {', '.join(contents.values)}.")
    frame = _as_frame(contents, data_file(options))
    _print_notes(contents.unused, *contents.notes)
    settings = {name: x for name, x in given.items() if name not in ("priors", "drop_missing")}
    description = ", ".join(filter(None, [what, _describe(settings), f"{len(frame):,} rows read"]))
    roles = wanted([*frame.columns])
    kinds: dict[str, Role] = {"O": "category", "b": "either"}
    found = {x: kinds.get(frame[x].dtype.kind, "number") for x in frame if roles[x] != "text"}
    return Problem(build(what, frame, **given), {}, description, roles=roles | found)


def new_data(options: Namespace, problem: Problem, path: Path) -> Any:
    """What a file gives a fitted model to predict for, read as its fitted data were."""
    if problem.roles is None:
        return _new_arguments(options, problem, path)
    from gibbs_jax.tables.table import as_text

    if models.READY[options.model].kind != "formula":
        raise ValueError("Only regressions take new rows. To forecast, add empty rows and refit.")
    assert isinstance(problem.model, models.ReadyModel)
    roles = {name: problem.roles[name] for name in problem.model.columns or problem.roles}
    contents = read_data(path, lambda _: roles, options.encoding, options.decimal)
    _print_notes(contents.unused, *contents.notes)
    if not contents.values:
        raise ValueError(f"{path} has none of the model's columns: {', '.join(roles)}.")
    frame = _as_frame(contents, path)
    for name in frame:  # A few rows may hold only those levels that look like numbers.
        if roles[name] == "category" and frame[name].dtype.kind != "O":
            frame[name] = frame[name].map(as_text, na_action="ignore").astype("category")
    return frame


def _new_arguments(options: Namespace, problem: Problem, path: Path) -> dict[str, Any]:
    model: Any = problem.model
    is_bugs = _is_bugs(options.model or "normal")
    names = model.names if is_bugs else _parameters(model)
    column_of = {name: dict(options.column).get(name, name) for name in names}
    roles: dict[str, Role] = dict.fromkeys(column_of.values(), "number")
    if is_bugs:
        values = bugs.read_data(path, encoding=options.encoding, decimal=options.decimal)
        _print_notes([name for name in values if name not in roles])
    else:
        contents = read_data(path, lambda _: roles, options.encoding, options.decimal)
        values = contents.values
        _print_notes(contents.unused, *contents.notes)
    if not (found := {name: values[x] for name, x in column_of.items() if x in values}):
        raise ValueError(f"{path} has none of the model's arguments: {', '.join(sorted(names))}.")
    # A table can give a size or another scalar only as a constant column.
    scalars = (x for x in found if np.ndim(problem.data.get(x, [])) == 0 < np.ndim(found[x]))
    return found | {x: np.ravel(found[x])[0].item() for x in scalars if not np.ptp(found[x])}


def _as_frame(contents: Contents, path: Path) -> Any:
    """Its index numbers the rows as the file does."""
    import pandas as pd

    index = pd.Index(_row_numbers(contents, path), name=contents.row_word)
    return pd.DataFrame(contents.values, index, copy=False)


def _row_numbers(contents: Contents, path: Path) -> np.ndarray:
    if contents.rows is not None:
        return contents.rows
    (first, shape), *others = [(name, np.shape(x)) for name, x in contents.values.items()]
    for name, other in [(first, shape), *others]:
        if len(other) != 1:
            raise ValueError(f"{path}: {name!r} must be a list with one value for each row.")
        if other != shape:
            raise ValueError(
                f"{path}: {name!r} has {other[0]} values, but {first!r} has {shape[0]}. "
                "Write null where a value is missing."
            )
    return np.arange(1, shape[0] + 1)


def _is_example(options: Namespace) -> bool:
    return (
        options.data == "example"
        and options.model in models.READY
        and not Path("example").is_file()
    )


def _example_arguments(options: Namespace) -> dict[str, Any]:
    return dict(models.READY[options.model].example) if _is_example(options) else {}


def _checked_arguments(options: Namespace, names: list[str]) -> dict[str, Any]:
    given = given_arguments(options)
    if foreign := [name for name in given if name not in names]:
        raise ValueError(
            f"{flag(foreign[0])} does not apply to the model {options.model}. "
            f"It takes {', '.join(names)}."
        )
    _check_known(dict(options.set), names)
    return given | {n: from_json(n, x) if isinstance(x, list) else x for n, x in options.set}


def _numeric_arguments(
    options: Namespace, names: list[str]
) -> tuple[dict[str, Any], dict[str, str]]:
    """For a model that takes only numbers, the arguments that flags give, and that they rename."""
    given, renamed = _checked_arguments(options, names), dict(options.column)
    _check_known(renamed, names)
    if options.text:
        raise ValueError(f"--text does not apply to {options.model}, which takes only numbers.")
    return given, renamed


def _check_known(given: Mapping[str, Any], names: list[str]) -> None:
    if unknown := [name for name in given if name not in names]:
        raise ValueError(f"The model has no argument {unknown[0]!r}. It takes {', '.join(names)}.")


def _read(options: Namespace, wanted: Callable[[list[str]], Mapping[str, Role]]) -> Contents:
    if options.data == "example" and not data_file(options).is_file():
        models.example_path(options.model)  # It says which models have one.
    return read_data(data_file(options), wanted, options.encoding, options.decimal)


def _lacking(options: Namespace, column: str, contents: Contents) -> str:
    present = ", ".join([*contents.values, *contents.unused]) or "none"
    return f"{data_file(options)} has no column {column!r}. It has: {present}."


def _print_notes(unused: list[str], *notes: str) -> None:
    if unused:
        tell(f"Not used by the model: {', '.join(unused)}.")
    for note in notes:
        tell(note)


def _describe(arguments: Mapping[str, Any]) -> str:
    return ", ".join(
        f"{name} ({' x '.join(map(str, np.shape(value)))} values)"
        if isinstance(value, np.ndarray) and value.ndim
        else f"{name} = {value}"
        for name, value in arguments.items()
    )


def _parameters(model: Model) -> dict[str, Any]:
    """The default of each argument that can be passed by name."""
    return {
        name: parameter.default
        for name, parameter in inspect.signature(model).parameters.items()
        if parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
    }


def _with_variance_prior(data: dict[str, Any]) -> dict[str, Any]:
    guess = {name: data.pop(name) for name in VARIANCE_GUESS if name in data}
    if guess and ("nu_0" in data or "beta_0" in data):
        raise ValueError("Give the prior of sig2 as nu_0 and beta_0, or as n_0 and s2_0, not both.")
    return data | models.variance_prior(**guess) if guess else data
