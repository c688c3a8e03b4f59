"""The progress bar."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any


@contextmanager
def progress_bar(
    total: int, shown: bool, unit: str = "sweeps"
) -> Iterator[Callable[[str, Iterable[int]], None]]:
    """Gives a function that works through a phase's rounds, under a progress bar or not."""
    if not shown:
        yield partial(_work_through, None)
        return
    from tqdm.auto import tqdm

    with tqdm(total=total, unit=f" {unit}", unit_scale=True) as bar:
        yield partial(_work_through, bar)


def _work_through(bar: Any, label: str, rounds: Iterable[int]) -> None:
    if bar is not None:
        bar.set_description(label, refresh=False)
    for done in rounds:
        if bar is not None:
            bar.update(done)
