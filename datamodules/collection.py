"""Listed images, checked and dealt into train, val and test."""

from collections import Counter, defaultdict
from collections.abc import Collection as Digests

from datamodules.items import Item
from datamodules.splits import at_most, connected, draw, same_group
from datamodules.survey import BURST, COPY, Survey
from patchnet.errors import PatchNetError, some
from patchnet.progress import log

SPLITS = ("train", "val", "test")


class Collection:
    """`rows` has each split's places in `items`. An item without a split starts in train."""

    def __init__(self, items: list[Item], check: bool) -> None:
        self.items, self.labels = items, [item.label for item in items]
        self.rows = {split: [r for r, item in enumerate(items) if (item.split or "train") == split] for split in SPLITS}
        self.drawn: list[str] = []
        self.survey = Survey(items) if check else None
        self.repeats = self._repeats()

    def digests(self, *splits: str) -> list[int]:
        """Of these splits' files; none without a survey."""
        return [self.survey.files[row] for split in splits for row in self.rows[split]] if self.survey else []

    def draw_missing(
        self, fractions: dict[str, float], per_class: dict[str, int | None], seed: int, trained_on: Digests[int]
    ) -> None:
        """Draw test, cut train down to its `per_class`, then draw val. Files that are `trained_on` are drawn last."""
        groups, known = self._groups(), self._rows_of(trained_on)
        for split in ("test", "val"):
            if split == "val":
                self.limit(per_class, seed)
            if not self.rows[split] and fractions[split]:
                drawn = draw(self.rows["train"], self.labels, groups, fractions[split], f"{split} {seed}", known)
                self.rows[split], self.rows["train"] = sorted(drawn), [r for r in self.rows["train"] if r not in drawn]
                self.drawn.append(split)
            self._warn_of(known, split)
        untested = sorted(set(self.labels) - {self.labels[row] for row in self.rows["test"]})
        if "test" in self.drawn and untested:
            log.warning(
                "These classes are each one photograph or group, so they have no test image: %s.", some(untested)
            )

    def draw_training(self, count: int, seed: int) -> None:
        """`count` images of each class to train on, and all others to test, as Caltech-256 is used."""
        self.rows["train"] = at_most(self.rows["train"], self.labels, count, f"train {seed}")
        groups = self._groups()
        used = {groups[row] for row in self.rows["train"]}
        self.rows["test"] = [row for row, group in enumerate(groups) if group not in used]

    def limit(self, per_class: dict[str, int | None], seed: int) -> None:
        for split, count in per_class.items():
            self.rows[split] = at_most(self.rows[split], self.labels, count, f"{split} {seed}")

    def hold_out_unseen(self, seen: Digests[int]) -> None:
        """Make the test split for a model that was fitted on the files with these digests."""
        known = self._rows_of(seen)
        if self.rows["test"]:
            pass
        elif len(seen) / 2 < len(known) < len(self.items):  # the folder that it was fitted on
            unseen = [row for row in range(len(self.items)) if row not in known]
            self.rows = {"train": sorted(known), "val": [], "test": unseen}
            log.info("Testing on the %d images that the model was not fitted on.", len(unseen))
        else:
            self.rows = {"train": [], "val": [], "test": list(range(len(self.items)))}
        self._warn_of(known, "test")

    def _rows_of(self, digests: Digests[int]) -> set[int]:
        return {row for row, digest in enumerate(self.survey.files if self.survey else ()) if digest in digests}

    def _warn_of(self, known: set[int], split: str) -> None:
        if both := [self.items[row].path for row in self.rows[split] if row in known and row not in self.repeats]:
            log.warning("The model has seen %d of the %s images, which flatters it: %s.", len(both), split, some(both))

    def _groups(self) -> list[int]:
        sure = same_group(self.items) + (self.survey.identical() if self.survey else [])
        alike = self.survey.alike(BURST) if self.survey else []
        groups = connected(len(self.items), sure + alike)
        # Where most of a class looks alike, as under a fixed camera, likeness says nothing about repeats.
        sizes, classes = Counter(zip(self.labels, groups)), Counter(self.labels)
        uniform = sorted({label for (label, _), size in sizes.items() if size > max(1, 0.9 * classes[label])})
        if loose := [pair for pair in alike if self.labels[pair[0]] in uniform]:
            names = sorted({self.labels[row] for row, _ in loose})
            log.warning("Nearly all images look alike in %s, so only exact repeats stay together there.", some(names))
        return connected(len(self.items), sure + list(set(alike) - set(loose)))

    def _repeats(self) -> dict[int, int]:
        """Rows of the data's own val or test split that stand in an earlier split too, each with its twin."""
        if sum(map(bool, self.rows.values())) < 2:
            return {}
        sides = defaultdict(set)
        for item in self.items:
            sides[item.group].add(item.split or "train")
        if torn := [group for group, splits in sides.items() if group is not None and len(splits) > 1]:
            raise PatchNetError(f"These groups stand in more than one split: {some(torn)}. Keep each in one.")
        if self.survey is None:
            return {}
        identical = self.survey.identical()
        repeats = self._across(identical)
        copies = {
            row: twin for row, twin in self._across(identical + self.survey.alike(COPY)).items() if row not in repeats
        }
        for found, what in ((repeats, "Images on both sides"), (copies, "Near copies on both sides")):
            if named := [f"{self.items[row].path} = {self.items[twin].path}" for row, twin in found.items()]:
                log.warning(
                    "%s of the given split, which is kept (%d):\n  %s", what, len(named), "\n  ".join(named[:200])
                )
        return repeats

    def _across(self, pairs: list[tuple[int, int]]) -> dict[int, int]:
        groups, found = connected(len(self.items), pairs), {}
        earlier: dict[int, int] = {}
        for rows in self.rows.values():
            found.update({row: earlier[groups[row]] for row in rows if groups[row] in earlier})
            earlier = {groups[row]: row for row in rows} | earlier
        return found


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
