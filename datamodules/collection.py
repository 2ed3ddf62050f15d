"""Listed images, checked and dealt into train, val and test."""

from collections import Counter, defaultdict
from functools import cached_property

import torch
from torch import Tensor

from datamodules.checking import check_files
from datamodules.items import Item
from datamodules.splits import at_most, draw
from patchnet.data.loaders import SPLITS
from patchnet.errors import PatchNetError, some
from patchnet.images import twins
from patchnet.progress import log
from patchnet.settings import Cache


class Collection:
    """`rows` has each split's places in `items`. An item without a split starts in train."""

    def __init__(self, items: list[Item], check: bool, cache: Cache, workers: int | None) -> None:
        self.workers = workers
        self.items, self.labels, self.check, self.cache = items, [item.label for item in items], check, cache
        self.rows = {split: [r for r, item in enumerate(items) if (item.split or "train") == split] for split in SPLITS}
        self.drawn: list[str] = []
        self.digests, self.signatures = torch.full((len(items),), -1), torch.zeros(len(items), twins.LENGTH).byte()
        sides = defaultdict(set)
        for item in items:
            sides[item.group].add(item.split or "train")
        if torn := [group for group, splits in sides.items() if group is not None and len(splits) > 1]:
            raise PatchNetError(f"These groups stand in more than one split: {some(torn)}. Keep each in one.")

    def checked(self, rows: list[int]) -> tuple[Tensor, Tensor]:
        """The digests and signatures of these rows' files, each of which is decoded once."""
        if new := [row for row, digest in zip(rows, self.digests[rows].tolist()) if digest < 0]:
            paths = [self.items[row].path for row in new]
            self.digests[new], self.signatures[new] = check_files(paths, self.cache, self.workers)
        return self.digests[rows], self.signatures[rows]

    @cached_property
    def groups(self) -> list[int]:
        """For each row, the first of those that belong with it."""
        named = [item.group for item in self.items]
        if not self.check:
            return twins.connected(len(named), twins.equal(named))
        _, signatures = self.checked(list(range(len(named))))
        groups, uniform = twins.find_groups(signatures, self.labels, named)
        if uniform:
            log.warning("Nearly all images look alike in %s, so only exact repeats stay together there.", some(uniform))
        conflicts = twins.conflicts(signatures, self.labels, groups)
        self._name({row: twin for row, twin in conflicts.items() if twin < row}, "One photograph under two labels")
        earlier: dict[int, int] = {}
        for split, rows in self.rows.items():
            repeats = {row: earlier[groups[row]] for row in rows if groups[row] in earlier}
            self._name(repeats, f"Images of the given {split} split, which is kept, with a twin in another")
            earlier = {groups[row]: row for row in rows} | earlier
        return groups

    def draw_missing(
        self, fractions: dict[str, float], per_class: dict[str, int | None], seed: int, trained_on: twins.Seen
    ) -> None:
        """Draw test, cut train down to its `per_class`, then draw val. Images that are `trained_on` are drawn last."""
        groups, known = self.groups, self._recognised(trained_on)
        for split in ("test", "val"):
            if split == "val":
                self.limit(per_class, seed)
            if not self.rows[split] and fractions[split]:
                drawn = draw(self.rows["train"], self.labels, groups, fractions[split], f"{split} {seed}", known)
                self.rows[split], self.rows["train"] = sorted(drawn), [r for r in self.rows["train"] if r not in drawn]
                self.drawn.append(split)
        untested = sorted(set(self.labels) - {self.labels[row] for row in self.rows["test"]})
        if "test" in self.drawn and untested:
            log.warning(
                "These classes are each one photograph or group, so they have no test image: %s.", some(untested)
            )

    def draw_training(self, count: int, seed: int) -> None:
        """`count` images of each class to train on, and all others to test, as Caltech-256 is used."""
        groups, self.rows["train"] = self.groups, at_most(self.rows["train"], self.labels, count, f"train {seed}")
        used = {groups[row] for row in self.rows["train"]}
        self.rows["test"] = [row for row, group in enumerate(groups) if group not in used]

    def limit(self, per_class: dict[str, int | None], seed: int) -> None:
        for split, count in per_class.items():
            self.rows[split] = at_most(self.rows[split], self.labels, count, f"{split} {seed}")

    def hold_out_unseen(self, seen: twins.Seen) -> int:
        """Without a test split, make one of all that is new to a model. Gives how many images that leaves out."""
        if self.rows["test"]:
            return 0
        self.check = True
        groups, known = self.groups, self._recognised(seen)
        used = {groups[row] for row in known}
        self.rows = {
            "train": sorted(known),
            "val": [],
            "test": [r for r, group in enumerate(groups) if group not in used],
        }
        return len(groups) - len(self.rows["test"])

    def _recognised(self, seen: twins.Seen) -> set[int]:
        if not len(seen.digests):
            return set()
        return set(seen.recognises(*self.checked(list(range(len(self.items))))).nonzero()[:, 0].tolist())

    def _name(self, pairs: dict[int, int], what: str) -> None:
        if named := [f"{self.items[row].path} = {self.items[twin].path}" for row, twin in pairs.items()]:
            log.warning("%s (%d):\n  %s", what, len(named), "\n  ".join(named[:200]))


def class_names(items: list[Item], known: list[str] | None) -> list[str]:
    """The classes of the training images, or the `known` ones of a model, which every image must belong to."""
    counts = Counter(item.label for item in items)
    classes = known or sorted({item.label for item in items if item.split in (None, "train")})
    if not classes:
        raise PatchNetError("There are no training images; the data needs a train split.")
    if unknown := sorted(set(counts) - set(classes)):
        whose = "The model does not know" if known else "There are no training images of"
        raise PatchNetError(f"{whose} these classes: {some(unknown)}. Rename or remove them; it has {some(classes)}.")
    if not known and len(classes) < 2:
        raise PatchNetError(
            f"There is only one class, {classes[0]}; give the folder that holds two or more class folders."
        )
    if not known and (single := [label for label in classes if counts[label] < 2]):
        raise PatchNetError(f"These classes have only one image: {some(single)}. Add images, or remove the class.")
    return classes
