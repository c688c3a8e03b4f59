"""What the experiments share: their options, and how they hand in a table and a figure."""

import argparse
from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure


def parse(arguments: list[str] | None, description: str, **sizes: tuple[int, int, str]):
    """The options. Each of `sizes` is a count, given as its default, its least and its meaning."""
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    for name, (default, _, meaning) in sizes.items():
        parser.add_argument(f"--{name}", type=int, default=default, help=f"{meaning} ({default:,})")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--output", type=Path, default=Path("output"), help="folder for the figure")
    options = parser.parse_args(arguments)
    for name, least in {"seed": 0, **{name: size[1] for name, size in sizes.items()}}.items():
        if getattr(options, name) < least:
            parser.error(f"--{name} must be {least:,} or more")
    try:
        options.output.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(f"--output must be a folder that can be written: {error}")
    return options


def panels(count: int, width: float = 4.4) -> tuple[Figure, list]:
    figure = Figure((count * width, 3.5), layout="constrained")
    row = list(figure.subplots(1, count, squeeze=False)[0])
    for axes in row:
        axes.spines[["top", "right"]].set_visible(False)
    return figure, row


def hand_in(table: pd.DataFrame, figure: Figure, folder: Path, script: str) -> pd.DataFrame:
    """Print the table, and write the figure under the script's name."""
    print(
        table.to_string(na_rep="", float_format=lambda x: f"{x:,{'.0f' if x >= 1000 else '.4g'}}")
    )
    path = folder / f"{Path(script).stem}.png"
    figure.savefig(path, dpi=100)
    print(f"\nWrote {path}")
    return table
