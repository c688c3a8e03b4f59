"""The command's options."""

import json
from argparse import ArgumentParser, ArgumentTypeError
from collections.abc import Callable
from pathlib import Path
from typing import Any

from gibbs_jax import __version__

NORMAL_PRIOR = {
    "mu_0": "prior mean of mu (default 0)",
    "sig2_0": "prior variance of mu (default 1)",
    "nu_0": "shape of the inverse gamma prior of sig2 (default 1)",
    "beta_0": "rate of that prior (default 1)",
    "n_0": "or give that prior as the number of observations it is worth (default 2)",
    "s2_0": "and its guess of the variance (default 1)",
}


def parser() -> ArgumentParser:
    top = ArgumentParser(prog="gibbs-jax", description="Gibbs sampling for NumPyro models.")
    top.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    command = top.add_subparsers(dest="command", required=True).add_parser(
        "sample",
        help="sample a posterior and print its summary",
        usage="%(prog)s MODEL DATA [options]",
        description="Sample a posterior and print its summary. Try: %(prog)s normal example",
        epilog="Exit status: 0 done, 1 cross-check failed, 2 error, 3 cross-check inconclusive.",
        allow_abbrev=False,
    )
    command.add_argument(
        "model", metavar="MODEL", help="normal, or a NumPyro model as file.py:function"
    )
    command.add_argument(
        "data", metavar="DATA", help="a CSV, TSV or JSON file, or the word example"
    )

    add = command.add_argument_group("data").add_argument
    repeated: dict[str, Any] = {"action": "append", "default": []}
    add(
        "--column",
        type=_pair,
        metavar="ARGUMENT=COLUMN",
        **repeated,
        help="read an argument of the model from a column of another name",
    )
    add(
        "--set",
        type=_assignment,
        metavar="ARGUMENT=VALUE",
        **repeated,
        help="give an argument of the model, as a JSON value",
    )
    add("--decimal", choices=[".", ","], metavar="MARK", help="the decimal mark, . or ,")
    add("--encoding", default="utf-8-sig", help="of the data file (default UTF-8)")

    add = command.add_argument_group("prior of the normal model").add_argument
    for name, meaning in NORMAL_PRIOR.items():
        add(f"--{name.replace('_', '-')}", f"--{name}", type=float, metavar="X", help=meaning)

    add = command.add_argument_group("sampling").add_argument
    for name, least, default, meaning in [
        ("draws", 1, 1000, "draws to store in each chain (default 1000)"),
        ("warmup", 0, None, "sweeps to drop first (default: the sampler's own)"),
        ("thinning", 1, 1, "store every Nth sweep (default 1)"),
        ("chains", 1, 4, "number of chains (default 4)"),
        ("seed", 0, 0, "random seed (default 0)"),
    ]:
        add(f"--{name}", type=_whole(least), default=default, metavar="N", help=meaning)
    add("--start", type=_assignment, metavar="SITE=VALUE", **repeated, help="a starting value")
    add("--keep", type=_names, action="extend", metavar="SITE,...", help="store only these sites")
    add("--no-cache", action="store_true", help="keep no compiled code between runs")

    add = command.add_argument_group("output").add_argument
    add("--plan", action="store_true", help="print how each site is updated")
    add("--all-rows", action="store_true", help="print every element of large sites")
    add("--plots", type=Path, metavar="FOLDER", help="write PNG plots there")
    add("--cross-check", action="store_true", help="compare the result with NUTS")
    add("--debug", action="store_true", help="show the traceback of an error")
    return top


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
        return name, json.loads(value)
    except ValueError:
        raise ArgumentTypeError(
            f'{value!r} is no JSON value, such as 0.5, [1, 2], "text" or null'
        ) from None
