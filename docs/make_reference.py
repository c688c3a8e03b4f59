"""Write the reference with pdoc, to the folder given or to output/reference."""

import inspect
import sys
import warnings
from importlib import import_module
from pathlib import Path
from types import ModuleType

import pdoc

import gibbs_jax

# What users meet without importing it. Of these modules, only these names are shown.
ALSO = {
    "gibbs_jax.cli": ["main"],
    "gibbs_jax.derive.sampler": ["DerivedSampler"],
    "gibbs_jax.diagnostics.tables": ["Printed"],
    "gibbs_jax.interop.arviz": ["to_arviz"],
    "gibbs_jax.problem.plan": ["Plan"],
    "gibbs_jax.storage.record": ["Record", "Retuning", "Target"],
}


def load(module: ModuleType) -> None:
    """pdoc does not see names that load on first use."""
    for name in module.__all__:
        vars(module)[name] = value = getattr(module, name)
        if inspect.ismodule(value):
            load(value)


def write(folder: Path) -> None:
    load(gibbs_jax)
    for module, names in ALSO.items():
        import_module(module).__all__ = names
    # It shows the fields of named tuples as they are written, which will do.
    warnings.filterwarnings("ignore", "Error parsing type annotation")
    pdoc.render.configure(docformat="google", show_source=False)
    # These are public as functions, and not as the modules of the same names.
    hidden = "!gibbs_jax.derive", "!gibbs_jax.steps.slice"
    pdoc.pdoc("gibbs_jax", *hidden, "gibbs_jax.storage", *ALSO, output_directory=folder)


if __name__ == "__main__":
    write(Path(sys.argv[1] if sys.argv[1:] else "output/reference"))
