"""Stage 2: projections, codebooks and the head, from cached features."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from patchnet import ranks
from patchnet.errors import PatchNetError
from patchnet.nn.branch import Tap
from patchnet.nn.head import LinearHead
from patchnet.nn.model import SceneModel
from patchnet.progress import progress
from patchnet.settings import Head
from patchnet.tasks.codes import Codes
from patchnet.tasks.features import Features, Split
from patchnet.tasks.head_fit import fit_head
from patchnet.tasks.metrics import Scored
from patchnet.tasks.sampling import stratified

SAMPLE_IMAGES = 4096
SAMPLE_PATCHES = 50_000


class Coder:
    """Fits and runs the branches of one encoder on its cached features. `seconds` adds up each branch's own time."""

    def __init__(self, features: Features, seed: int = 0) -> None:
        self.features, self.encoder, self.seed = features, features.encoder, seed
        self.seconds: dict[str, float] = defaultdict(float)

    def fit_branches(self, train: Split) -> None:
        branches = {name: branch for name, branch in self.encoder.branches.items() if branch.needs_fit}
        if not branches:
            return
        rows = stratified(train.labels, SAMPLE_IMAGES, self.seed)
        sample = self._sample(train, rows, list(dict.fromkeys(tap for b in branches.values() for tap in b.taps)))
        for name, branch in progress(branches.items(), "codebooks", unit="branch"):
            with self.timed(name):
                branch.fit(train.labels[rows], self.seed, *(sample[tap] for tap in branch.taps))
        share(self.encoder.branches)

    def batches(self, split: Split) -> Iterator[dict[str, Tensor]]:
        for frozen in self.features.batches(split, f"codes ({split.name})"):
            with self.features.runtime.inference():
                read, codes = self.encoder.read(frozen), {}
                for name, branch in self.encoder.branches.items():
                    with self.timed(name):
                        codes[name] = branch(*(read[tap] for tap in branch.taps))
            yield codes

    def codes(self, split: Split) -> Codes:
        folder, device = self.features.cache.root.parent, self.features.runtime.device
        return Codes(split, self.encoder.widths, folder, device).extend(self.batches(split))

    @torch.no_grad()
    def scores(self, split: Split, *heads: LinearHead) -> list[Scored]:
        """Each head's scores, from one pass."""
        found = [[torch.zeros(0, len(head.bias))] for head in heads]
        for codes in self.batches(split):
            for scores, head in zip(found, heads):
                scores.append(head(codes).cpu())
        check_labels(split, len(heads[0].bias))
        return [Scored(split.in_order(torch.cat(scores)), split.labels) for scores in found]

    @contextmanager
    def timed(self, name: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.seconds[name] += time.perf_counter() - start

    def _sample(self, train: Split, rows: Tensor, taps: list[Tap]) -> dict[Tap, Tensor]:
        """The same few patches of every tap, for each of `rows`: (images, patches, D)."""
        places = torch.isin(train.rows, rows).nonzero()[:, 0]
        own, each, done = train.rows[places], -(-SAMPLE_PATCHES // len(rows)), 0
        sample: dict[Tap, Tensor] = defaultdict(lambda: torch.zeros(0, device=self.features.runtime.device))
        for frozen in self.features.batches(train, "sample", places):
            with self.features.runtime.inference():
                read = self.encoder.read(frozen, taps)
            for tap, bags in read.items():
                count, patches, width = bags.shape
                if tap not in sample:
                    sample[tap] = bags.new_empty(len(own), min(each, patches), width, dtype=torch.float32)
                for place, bag in enumerate(bags, done):
                    generator = torch.Generator().manual_seed(self.seed * 1_000_003 + int(own[place]))
                    sample[tap][place] = bag[torch.randperm(patches, generator=generator)[:each].to(bag.device)]
            done += count
        return {tap: train.in_order(sample[tap], own) for tap in taps}


def fit_closed_form(
    model: SceneModel, coder: Coder, head: Head, train: Split, val: Split | None, classes: list[str] | None
) -> Scored:
    """Fit `model`, and give its scores on images that it was not fitted to.

    `val` is only for a model whose backbone has trained on `train`'s labels; see `fit_head`.
    """
    classes = classes or [str(index) for index in range(int(train.labels.max()) + 1)]
    check_labels(train, len(classes))
    if len(train.labels.unique()) < 2:
        raise PatchNetError("A classifier needs training images of at least two classes.")
    coder.fit_branches(train)
    fitted = LinearHead(model.encoder.widths, len(classes)).to(model.device)
    unseen = fit_head(fitted, head, coder.codes(train), None if val is None else coder.codes(val))
    assert unseen is not None
    share(fitted)
    model.classes, model.head = classes, fitted
    return unseen


def check_labels(split: Split, classes: int) -> None:
    if split.labels.min() < 0 or split.labels.max() >= classes:
        found = f"{int(split.labels.min())} to {int(split.labels.max())}"
        raise PatchNetError(f"The {split.name} labels run from {found}, but the model has classes 0 to {classes - 1}.")


def share(module: torch.nn.Module) -> None:
    """Give every rank the first one's weights, which differ from its own by rounding at most."""
    if ranks.count() > 1:
        module.load_state_dict(ranks.from_first({key: value.cpu() for key, value in module.state_dict().items()}))
