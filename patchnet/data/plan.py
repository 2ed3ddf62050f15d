"""Which images each stage fits on, tunes on and is scored on. Nothing else decides that."""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import torch
from torch import Tensor

from patchnet.data.loaders import SPLITS, UNLABELLED
from patchnet.data.protocols import SceneData
from patchnet.data.source import ImageSource
from patchnet.errors import PatchNetError
from patchnet.images.twins import Seen, find_groups


class Roles(NamedTuple):
    """The sorted rows that one stage uses."""

    fitted: Tensor
    tuned: Tensor  # settings are chosen on these; a row that is also fitted is scored by a fit without its group
    validated: Tensor  # the `val` figures are of these


@dataclass(frozen=True)
class Plan:
    """One line for each image. The splits and `memorised` are masks."""

    classes: tuple[str, ...]
    labels: Tensor
    groups: Tensor  # images with the same number belong together, and are left out of a fit together
    train: Tensor
    val: Tensor
    test: Tensor
    memorised: Tensor  # a network has trained on the image or on its group, so its features say too much
    unlabelled: Tensor  # for a teacher to label; none repeats an image of the splits
    drawn: tuple[str, ...] = ()  # the splits that were taken from the training images
    targets: Tensor | None = None  # (n, C): the label or a teacher's probabilities, once it has labelled some images

    @classmethod
    def of(cls, source: ImageSource, classes: list[str], trained_on: Seen, known: frozenset[str] = frozenset()) -> Self:
        """`known` are the classes of networks whose training images cannot all be recognised."""
        listing = source.listing
        masks = [torch.tensor([split == name for split in source.splits]) for name in (*SPLITS, UNLABELLED)]
        train, val, test, unlabelled = masks
        count = int((~unlabelled).sum())
        labels, digests, signatures = torch.tensor(listing.labels[:count]), listing.digests, listing.signatures
        classes = classes or source.classes or [str(index) for index in range(int(labels.max()) + 1)]
        if labels.min() < 0 or labels.max() >= len(classes):
            found = f"{int(labels.min())} to {int(labels.max())}"
            raise PatchNetError(f"The labels run from {found}, but the classes from 0 to {len(classes) - 1}.")
        firsts = find_groups(signatures[:count], listing.labels[:count], listing.groups[:count])[0]
        groups = torch.tensor([*firsts, *range(count, len(train))])
        labels = torch.cat([labels, torch.full((len(train) - count,), -1)])
        if count < len(train):
            unlabelled[count:] = ~Seen(digests[:count], signatures[:count]).recognises(
                digests[count:], signatures[count:]
            )
        memorised = trained_on.recognises(digests, signatures)
        memorised |= train & torch.tensor([name in known for name in classes])[labels]
        drawn = tuple(source.datamodule.drawn) if isinstance(source.datamodule, SceneData) else ()
        memorised = torch.isin(groups, groups[memorised])
        return cls(tuple(classes), labels, groups, train, val, test, memorised, unlabelled, drawn)

    @property
    def scored(self) -> Tensor:
        """The test rows that count. A split that the data gives is kept, repeats and all, so that results compare."""
        return _rows(self.test & ~self.memorised & ~(self.repeated & ("test" in self.drawn)))

    @property
    def repeated(self) -> Tensor:
        """The test images with a twin or a group in another split."""
        return self.test & self._beside(~self.test)

    @property
    def training(self) -> Roles:
        """Of the stages that take gradient steps, and of the head that end-to-end training starts from."""
        unseen = _rows(self.val & ~self.memorised & ~self._beside(self.train))
        return Roles(self._enough(self.train), unseen, unseen)

    def closed_form(self, hold_out: bool = False) -> Roles:
        """Drawn validation images are fitted on too, unless they must be held out for the training that follows."""
        fitted = self.train | (self.val & ("val" in self.drawn and not hold_out))
        val, fresh = self.val & ~fitted & ~self.memorised & ~self._beside(fitted), fitted & ~self.memorised
        # Cross-validation tunes on the fitted images, if enough of them are new to the networks.
        tuned = fresh | (val & (2 * fresh.sum() < fitted.sum()))
        return Roles(self._enough(fitted), _rows(tuned), _rows(val if val.any() else tuned))

    def labelled_by(self, probabilities: Tensor) -> "Plan":
        """The plan in which the unlabelled images that a teacher places in any class are training images too."""
        added = self.unlabelled & (probabilities.sum(1) > 0.5)
        if not added.any():
            return self
        labels = torch.where(added, probabilities.argmax(1), self.labels)
        targets = (labels[:, None] == torch.arange(len(self.classes))).float()
        targets[added] = probabilities[added] / probabilities[added].sum(1, keepdim=True)
        return replace(self, labels=labels, train=self.train | added, targets=targets)

    def unaided(self) -> "Plan":
        """The plan without a teacher's labels."""
        return replace(self, train=self.train & ~self.unlabelled, targets=None)

    def after_training(self) -> "Plan":
        """The plan once a network has taken gradient steps on the training split."""
        return replace(self, memorised=self.memorised | (self._beside(self.train) & ~self.test))

    def _beside(self, mask: Tensor) -> Tensor:
        return torch.isin(self.groups, self.groups[mask])

    def _enough(self, mask: Tensor) -> Tensor:
        if len(self.labels[mask].unique()) < 2:
            raise PatchNetError("A classifier needs training images of at least two classes.")
        return _rows(mask)


class FitData(NamedTuple):
    source: ImageSource
    plan: Plan

    def seen(self, rows: Tensor) -> Seen:
        listing = self.source.listing
        return Seen(listing.digests[rows], listing.signatures[rows], not self.source.random)

    def after_training(self) -> "FitData":
        return FitData(self.source, self.plan.after_training())

    def with_val_as_test(self) -> "FitData":
        """For what is scored on the validation images, and so must be neither fitted nor tuned on them."""
        return FitData(self.source, replace(self.plan, val=self.plan.test, test=self.plan.val))


def _rows(mask: Tensor) -> Tensor:
    return mask.nonzero()[:, 0]
