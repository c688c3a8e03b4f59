"""The examples in the manual run as they stand, with their own assertions."""

import re
from pathlib import Path

import jax
import pytest

ROOT = Path(__file__).parents[1]


@pytest.mark.slow
@pytest.mark.parametrize("page", ["README.md", "docs/derive.md", "docs/steps.md"])
def test_examples_run(page):
    examples = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    assert examples
    with jax.enable_x64(False):
        exec(compile("\n".join(examples), page, "exec"), {"__name__": "example"})
