"""Progress on stderr, from the first process only."""

import logging
import sys
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from patchnet import ranks

if TYPE_CHECKING:
    from tqdm import tqdm

log = logging.getLogger("patchnet")
log.addFilter(lambda _: ranks.is_first())


def progress(items: Iterable[Any] | None, title: str, total: int | None = None, unit: str = "it") -> "tqdm[Any]":
    """A bar with the time left. It shows only once the work has lasted two seconds, and rarely in a log file."""
    from tqdm import tqdm

    return tqdm(
        items,
        desc=title,
        total=total,
        unit=unit,
        delay=2,
        leave=False,
        mininterval=0.2 if sys.stderr.isatty() else 15,
        disable=not ranks.is_first(),
    )
