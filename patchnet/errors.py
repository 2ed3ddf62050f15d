"""The one exception that stands for a user's mistake."""

from collections.abc import Sequence

UNCALIBRATED = "This model knows its classes by their names alone, so its probabilities are not calibrated."
NOT_FINITE = "A network gives NaN or infinity; check its weights, or use precision 32."


class PatchNetError(ValueError):
    """Bad input. The message says what was wrong and what to do; the command line prints it without a traceback."""


def some(names: Sequence[object], most: int = 5) -> str:
    """The first few of `names` for a message, and how many more there are."""
    shown = ", ".join(str(name) for name in names[:most])
    return shown if len(names) <= most else f"{shown} and {len(names) - most} more"


def first_line(error: BaseException) -> str:
    """What another library's exception says, short enough to quote in a one-line message."""
    lines = str(error).strip().splitlines()
    return lines[0][:200] if lines else type(error).__name__
