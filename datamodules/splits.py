"""Drawing the splits that the data lacks: stratified, seeded, and with each group of images on one side."""

import random
from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Sequence
from typing import TypeVar

T = TypeVar("T")


def draw(
    rows: list[int], labels: Sequence[str], groups: Sequence[int], fraction: float, seed: str, last: Container[int] = ()
) -> set[int]:
    """About `fraction` of each class among `rows`, in whole groups. Every class keeps at least one image.

    Groups with a row in `last` are drawn only when no other is left.
    """
    members = defaultdict(list)
    for row in rows:
        members[groups[row]].append(row)
    left = Counter(labels[row] for row in rows)
    wanted = {label: max(1, round(fraction * count)) if fraction else 0 for label, count in left.items()}
    order = sorted(_shuffled(members.values(), seed), key=lambda group: any(row in last for row in group))
    drawn: set[int] = set()
    served: set[str] = set()

    def take(group: list[int], counts: Counter[str]) -> None:
        if all(count < left[label] for label, count in counts.items()):
            drawn.update(group)
            served.update(counts)
            left.subtract(counts)
            wanted.update({label: wanted[label] - count for label, count in counts.items()})

    for group in order:
        counts = Counter(labels[row] for row in group)
        if sum(abs(wanted[label] - count) - abs(wanted[label]) for label, count in counts.items()) < 0:
            take(group, counts)
    # A class of a few large groups gives its smallest, though that is more than its share.
    for group in sorted(order, key=len):
        counts = Counter(labels[row] for row in group)
        if fraction and group[0] not in drawn and not served.issuperset(counts):
            take(group, counts)
    return drawn


def at_most(rows: list[int], labels: Sequence[str], count: int | None, seed: str) -> list[int]:
    """`count` of each class's rows. A smaller count gives a subset of a larger one's."""
    if count is None:
        return rows
    taken: Counter[str] = Counter()
    kept = []
    for row in _shuffled(rows, seed):
        taken[labels[row]] += 1
        if taken[labels[row]] <= count:
            kept.append(row)
    return sorted(kept)


def _shuffled(values: Iterable[T], seed: str) -> list[T]:
    generator = random.Random(seed)  # Python promises the stream of random(), and not that of shuffle()
    return sorted(values, key=lambda _: generator.random())
