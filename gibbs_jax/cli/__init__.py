"""The `gibbs-jax` command. Nothing heavy is imported until the options have been read.

`gibbs-jax COMMAND --help` lists the options. Data files are read as follows.

**Tables** have a header row and then a row for each observation. Also read are commas, semicolons,
tabs or bars; a byte-order mark; any line ends; titles within 100 lines above the header; empty
rows; decimal commas; `1,234.5` and `1 234,5`; and `TRUE` and `FALSE`, which are truth values in a
formula and otherwise 1 and 0. A missing value is an empty cell, `NA`, `N/A`, `#N/A`, `<NA>`, `NaN`,
`null`, `None` or `.`. In a table of one column an empty line is skipped, with a note. Anything else
stops with its row, column and value: a cell that is no finite number, a row of the wrong length, a
repeated name, a last row of totals, or a number such as `1,234` when nothing shows what its mark
means. A table is held in memory while it is read.

**JSON**, in a file whose name ends in `.json`, is an object of numbers, lists and nested lists, or
a list of records. Scalars stay Python numbers, so they can be sizes. Strings may hold numbers or
the words for a missing value. It may nest 32 deep, in an option too. Records may lack a million
values in all, or ten for each that they have. Messages count items from 1, and a table's rows as
the file's lines.

**Categories** in a formula are columns of words, and any that appear only after `|` or inside
`C()`. `North` and `North ` are one level, `01` and `02` are groups of those names, and `NA` among
words is missing, with a note. These doubts are errors, which `--text COLUMN` settles by reading
cells exactly as written, with only empty ones missing:

- `North` beside `north` or `North.`, and groups `01` beside `1` or `1.1` beside `1.10`. They may be
  one level or two.
- A predictor with `1.5`, `2.5` and `3.O`, or with `12%`, `$30`, `5 kg` or dates. Numbers with a
  typo or a unit make no factor.

**A model of your own** gets columns as its arguments of the same names. They must be numbers, so
write categories as codes from 0. Whole numbers with none missing become integers, and all else
float64. If the file has columns that the model does not take, an argument that defaults to None
must be given too, so that a misspelt name cannot drop the observations. `--set y=null` leaves it
out.

**Outputs** that cannot be written, or that are a file of data, starts or code, or another output,
are refused before sampling. If one fails later, the others still appear. After a failure or Ctrl-C
in an output, a fit that is in no file is saved under a name that starts with `gibbs-jax-`, in the
current, temporary or home folder. `--plots` writes `trace`, `autocorrelation`, `rank`, `pair`,
`forest` and `predictive`; also `path` if a sweep updates two scalars in turn, and `cross_check`.
"""

import io
import sys
import warnings
from collections.abc import Sequence

from gibbs_jax.cli.messages import BAD_INPUT, INTERRUPTED, explained, model_list, tell, warn
from gibbs_jax.cli.options import parser


def main(arguments: Sequence[str] | None = None) -> int:
    options = parser().parse_args(arguments)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # Levels may be in any alphabet.
    if options.command == "models":
        print(model_list())
        return 0
    try:
        from gibbs_jax.cli import commands, conclusions

        with warnings.catch_warnings():
            warnings.showwarning = warn
            return (vars(conclusions) | vars(commands))[options.command](options)
    except KeyboardInterrupt:
        return INTERRUPTED
    except Exception as error:
        if options.debug:
            raise
        tell(f"gibbs-jax: {explained(error, options.model)}")
        return BAD_INPUT
