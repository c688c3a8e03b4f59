"""The command's options."""

import codecs
import json
from argparse import ArgumentParser, ArgumentTypeError
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from gibbs_jax import __version__
from gibbs_jax.models import READY
from gibbs_jax.tables import parse_json

ENCODING = "utf-8-sig"
EXIT_STATUS = "Exit status: 0 done, 1 cross-check failed, 2 error, 3 cross-check inconclusive."


def _whole(least: int) -> Callable[[str], int]:
    def convert(text: str) -> int:
        if not (text.isdecimal() and least <= int(text) < 2**32):
            raise ArgumentTypeError(f"{text!r} is no whole number from {least} to {2**32 - 1}")
        return int(text)

    return convert


def _names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",")]


def _pair(text: str) -> tuple[str, str]:
    name, _, value = text.partition("=")
    if not name.strip() or not value.strip():
        raise ArgumentTypeError(f"{text!r} is not of the form NAME=VALUE")
    return name.strip(), value.strip()


def _assignment(text: str) -> tuple[str, Any]:
    name, value = _pair(text)
    try:
        return name, parse_json(value)
    except json.JSONDecodeError:
        raise ArgumentTypeError(
            f'{value!r} is no JSON value, such as 0.5, [1, 2], "text" or null'
        ) from None
    except ValueError as error:
        raise ArgumentTypeError(f"in {name}, {error}") from None


def _model(text: str) -> str:
    return name if (name := text.lower().replace("-", "_")) in READY else text


def _encoding(text: str) -> str:
    try:
        name = codecs.lookup(text).name
    except LookupError:
        raise ArgumentTypeError(f"{text!r} is no encoding, such as cp1252 or utf-16") from None
    return ENCODING if name == "utf-8" else name


def _path(text: str) -> Path:
    """The shell leaves the tilde in --save=~/fit.npz alone."""
    return Path(text).expanduser()


def _number_or_name(text: str) -> int | float | str:
    for convert in (int, float):
        with suppress(ValueError):
            return convert(text)
    return text


# Each is the keyword of the same name in the ready models that take it.
MODEL_OPTIONS: dict[str, tuple[Callable[[str], Any], str, str]] = {
    "formula": (str, "FORMULA", "regressions: such as 'y ~ x + (1 | group)'"),
    "trials": (_number_or_name, "COLUMN|N", "logistic, probit: the number of trials in each row"),
    "success": (_number_or_name, "LEVEL", "logistic, probit: the response that counts as 1"),
    "weights": (str, "COLUMN", "regressions: how many times each row counts"),
    "levels": (str, "A,B,...", "ordinal, multinomial: the response's levels, in order"),
    "lower": (_number_or_name, "COLUMN|X", "censored: the lower limit"),
    "upper": (_number_or_name, "COLUMN|X", "censored: the upper limit"),
    "df": (float, "X", "robust: degrees of freedom; --set df=null learns them"),
    "expected": (float, "X", "horseshoe, spike_slab: how many predictors you expect to matter"),
    "components": (_whole(1), "N", "mixture: the number of components"),
    "states": (_whole(1), "N", "hmm: the number of states"),
    "family": (str, "NAME", "change_point: normal or poisson"),
    "time": (str, "COLUMN", "hmm, change_point, local_level: the time of each row"),
    "mu_0": (float, "X", "normal: prior mean of mu"),
    "sig2_0": (float, "X", "normal: prior variance of mu"),
    "nu_0": (float, "X", "normal: shape of the inverse gamma prior of sig2"),
    "beta_0": (float, "X", "normal: rate of that prior"),
    "n_0": (float, "X", "normal: or give that prior as the number of observations it is worth"),
    "s2_0": (float, "X", "normal: and its guess of the variance"),
}
REPEATED: dict[str, Any] = {"action": "append", "default": []}
SITES: dict[str, Any] = {"type": _names, "action": "extend", "metavar": "SITE,..."}
FILES = ("save", "checkpoint", "coda", "plots", "new", "minus", "inits")  # of only some commands
TRUST = "run the model and read the data that FIT names, which is safe only for your own files"


def flag(keyword: str) -> str:
    return "--prior" if keyword == "priors" else f"--{keyword.replace('_', '-')}"


def model_file(name: str) -> Path | None:
    """The file in `file.py:function`, or in `file.py` alone."""
    file = name if name.endswith(".py") else name.rpartition(":")[0]
    return Path(file) if file.endswith(".py") else None


def parser() -> ArgumentParser:
    top = ArgumentParser(
        prog="gibbs-jax",
        description="Gibbs sampling for ready models and NumPyro models.",
        epilog="Try: gibbs-jax sample linear example",
    )
    top.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = top.add_subparsers(dest="command", required=True, prog=top.prog)

    def command(name: str, usage: str, purpose: str, epilog: str | None = None) -> ArgumentParser:
        found = commands.add_parser(
            name,
            help=purpose,
            description=f"{purpose[0].upper()}{purpose[1:]}.",
            usage=f"%(prog)s {usage}",
            epilog=epilog,
            allow_abbrev=False,
        )
        found.set_defaults(**dict.fromkeys(FILES))
        return found

    sample = command(
        "sample", "MODEL DATA [options]", "sample a posterior and print its summary", EXIT_STATUS
    )
    _add_model(sample, optional=False)
    sample.set_defaults(fit=None)
    _add_sampling(sample)
    _add_output(sample, "write the fit there, for the other commands")

    summary = _on_fit(command, "summary", "summarise, plot or export a saved fit")
    extend = _on_fit(command, "extend", "add draws to a saved fit", EXIT_STATUS)
    extend.add_argument(
        "--draws",
        type=_whole(1),
        metavar="N",
        help="draws to add to each chain (default: those that a stopped run lacks, or 1000)",
    )
    for each in (sample, extend):
        add = each.add_argument_group("running until it is enough").add_argument
        add("--ess", type=_whole(1), metavar="N", help="go on until every element has this ESS")
        add("--max-sweeps", type=_whole(1), metavar="N", help="but no further, in each chain")
    _add_output(summary, None)
    _add_output(extend, "write the longer fit there, and leave FIT as it is")

    _add_conclusions(command)
    command("models", "", "list the ready models")
    return top


def model_parser() -> ArgumentParser:
    """For the words that name a model and its data, and nothing else."""
    words = ArgumentParser(prog="gibbs-jax", usage="MODEL DATA [options]", allow_abbrev=False)
    _add_model(words, optional=True)
    return words


def _on_fit(command: Callable[..., ArgumentParser], name: str, *words: str) -> ArgumentParser:
    found = command(name, "FIT [MODEL [DATA]] [options]", *words)
    found.add_argument("fit", type=_path, metavar="FIT", help="from --save or --checkpoint")
    _add_model(found, optional=True)
    found.add_argument("--trust", action="store_true", help=TRUST)
    return found


def _add_conclusions(command: Callable[..., ArgumentParser]) -> None:
    predict = _on_fit(command, "predict", "predict from a saved fit, for its own data or new data")
    score = _on_fit(command, "score", "give a saved fit's LOO, WAIC, DIC or evidence")
    compare = command("compare", "FIT FIT... [options]", "rank saved fits of the same data")
    compare.add_argument("--trust", action="store_true", help=TRUST)
    compare.add_argument("fits", type=_path, nargs="+", metavar="FIT", help="from --save")
    compare.add_argument(
        "--model",
        dest="models",
        metavar="'MODEL DATA [options]'",
        help="once for each FIT, in the same order",
        **REPEATED,
    )
    compare.set_defaults(model=None)

    add = predict.add_argument_group("prediction").add_argument
    add("--new", type=_path, metavar="FILE", help="new rows, or the arguments that change")
    add("--minus", type=_path, metavar="FILE", help="subtract the expected values for these rows")
    add("--expected-values", action="store_true", help="give means, and not simulated data")
    add("--no-groups", action="store_true", help="formulas: leave the group effects out")
    add("--new-levels", action="store_true", help="formulas: draw effects for new groups")
    add("--redraw", **SITES, help="latent sites to draw anew from their priors, or none")
    add("--all-rows", action="store_true", help="print every row")
    for each, criteria in ((score, ["loo", "waic", "dic", "evidence"]), (compare, ["loo", "waic"])):
        add = each.add_argument_group("scoring").add_argument
        add("--criterion", choices=criteria, default="loo", help="(default loo)")
        add("--by", metavar="NAME", help="leave out the levels of a group, argument or plate")
    for each, sites, table in [
        (predict, "to predict", "each prediction's mean, sd and quantiles"),
        (score, "that count as data", "each unit's score"),
        (compare, "that count as data", "the table"),
    ]:
        add = each.add_argument
        add("--sites", **SITES, help=f"the sites {sites} (default: the observed ones)")
        add("--draws", type=_whole(1), metavar="N", help="use about this many of all the draws")
        add("--csv", type=_path, metavar="FILE", help=f"write {table} as CSV")
        if each is not compare:
            add("--seed", type=_whole(0), default=0, metavar="N", help="random seed (default 0)")
        _add_housekeeping(add)


def _add_housekeeping(add: Callable[..., Any]) -> None:
    add("--no-cache", action="store_true", help="keep no compiled code between runs")
    add("--debug", action="store_true", help="show the traceback of an error")


def _add_model(command: ArgumentParser, optional: bool) -> None:
    count: dict[str, Any] = {"nargs": "?"} if optional else {}
    ready = "" if optional else f"{', '.join(READY)}, or "
    add = command.add_argument
    add(
        "model",
        type=_model,
        metavar="MODEL",
        help=f"{ready}a BUGS file, or a NumPyro model as file.py:function",
        **count,
    )
    add(
        "data", metavar="DATA", help="a CSV, TSV, JSON or R data file, or the word example", **count
    )

    add = command.add_argument_group("data").add_argument
    add(
        "--column",
        type=_pair,
        metavar="NAME=COLUMN",
        help="read an argument of the model, such as y, from a column of another name",
        **REPEATED,
    )
    add("--text", metavar="COLUMN", help="read a column as categories, as written", **REPEATED)
    add("--decimal", choices=[".", ","], metavar="MARK", help="the decimal mark, . or ,")
    add("--encoding", type=_encoding, default=ENCODING, help="of the data file (default UTF-8)")

    add = command.add_argument_group("model").add_argument
    add(
        "--set",
        type=_assignment,
        metavar="ARGUMENT=VALUE",
        help="give any argument of the model, as a JSON value",
        **REPEATED,
    )
    add(
        "--prior",
        type=_pair,
        metavar="NAME=PRIOR",
        help="a prior of a ready model, such as 'hours=Normal(0, 5)'",
        **REPEATED,
    )
    add("--drop-missing", action="store_true", help="regressions: leave out incomplete rows")
    for name, (convert, metavar, meaning) in MODEL_OPTIONS.items():
        spellings = dict.fromkeys([flag(name), f"--{name}"])
        add(*spellings, type=convert, metavar=metavar, help=meaning)


def _add_sampling(command: ArgumentParser) -> None:
    add = command.add_argument_group("sampling").add_argument
    for name, least, default, meaning in [
        ("draws", 1, None, "draws to store in each chain (default 1000), or with --ess at least"),
        ("warmup", 0, None, "sweeps to drop first (default: the sampler's own)"),
        ("thinning", 1, 1, "store every Nth sweep (default 1)"),
        ("chains", 1, 4, "number of chains (default 4)"),
        ("seed", 0, 0, "random seed (default 0)"),
    ]:
        add(f"--{name}", type=_whole(least), default=default, metavar="N", help=meaning)
    add("--start", type=_assignment, metavar="SITE=VALUE", help="a starting value", **REPEATED)
    add("--inits", type=_path, metavar="FILE", help="starting values, as JAGS or WinBUGS has them")
    add("--keep", **SITES, help="store only these sites")
    add("--float32", action="store_true", help="sample in single precision")
    add(
        "--checkpoint",
        type=_path,
        metavar="FILE",
        help="save there as the run goes; the same command again resumes from it",
    )
    add("--plan", action="store_true", help="print how each site is updated")


def _add_output(command: ArgumentParser, save: str | None) -> None:
    add = command.add_argument_group("output").add_argument
    command.set_defaults(seed=0)
    if save:
        add("--save", type=_path, metavar="FILE", help=save)
    add("--csv", type=_path, metavar="FILE", help="write the draws as CSV")
    add("--coda", metavar="STEM", help="write the draws for R's coda")
    add("--plots", type=_path, metavar="FOLDER", help="write PNG plots there")
    add("--sites", **SITES, help="report only these")
    add("--relabel", metavar="SITE", help="in the summary, undo switched labels or signs by SITE")
    add("--all-rows", action="store_true", help="print every element of large sites")
    add("--cross-check", action="store_true", help="compare the result with NUTS")
    _add_housekeeping(add)
