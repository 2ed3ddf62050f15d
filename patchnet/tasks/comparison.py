"""Baselines fitted and scored side by side, from one pass of the networks."""

import copy
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from lightning.pytorch import Trainer

from patchnet.catalogue import baseline_branches
from patchnet.grid import PatchGrid
from patchnet.nn.assembly import classifiers
from patchnet.nn.branch import resolved
from patchnet.nn.encoder import Encoder
from patchnet.nn.head import LinearHead
from patchnet.nn.patchnet import PatchNet
from patchnet.progress import progress
from patchnet.random_patches import RandomPatches
from patchnet.settings import Branch, Cache, Head
from patchnet.tasks import loaders
from patchnet.tasks.closed_form import Coder
from patchnet.tasks.features import Features, Runtime, Split
from patchnet.tasks.head_fit import fit_head
from patchnet.tasks.metrics import Figures, Scored, paired_difference
from patchnet.tasks.patch_classifier import PatchClassifier

PROBE = "probe"


class Outcome(NamedTuple):
    scored: Scored
    width: int
    seconds: float  # of its own codebooks, codes and head; the networks' pass is shared

    def figures(self, reference: Scored | None) -> Figures:
        paired = {} if reference is None else paired_difference(self.scored.correct, reference.correct)
        return {**self.scored.figures(), **paired, "code_width": self.width, "seconds": self.seconds}


@dataclass
class Comparison:
    """What all baselines share. Only `train` is ever fitted to."""

    networks: Mapping[str, PatchNet]
    grid: PatchGrid
    head: Head
    cache: Cache
    seed: int = 0

    def encoder(self, names: list[str]) -> tuple[Encoder, dict[str, list[str]]]:
        """One encoder with each distinct branch once, and the branches of each baseline."""
        keys: dict[Branch, str] = {}
        members = {}
        for name in names:
            branches = baseline_branches(name, list(self.networks), classifiers(self.networks), self.grid.sizes)
            spelled = [resolved(branch, self.networks, self.grid) for branch in branches.values()]
            members[name] = list(dict.fromkeys(keys.setdefault(branch, str(len(keys))) for branch in spelled))
        return Encoder(self.networks, {key: branch for branch, key in keys.items()}, self.grid).eval(), members

    def run(self, names: list[str], runtime: Runtime, train: Split, test: Split, classes: int) -> dict[str, Outcome]:
        encoder, members = self.encoder(names)
        coder = Coder(Features(encoder.to(runtime.device), self.cache, runtime), self.seed)
        coder.features.extract(train, test)
        coder.fit_branches(train)
        codes, heads, seconds = coder.codes(train), [], []
        for name in progress(names, "baselines", unit="head"):
            start = time.perf_counter()
            heads.append(LinearHead({key: encoder.widths[key] for key in members[name]}, classes).to(runtime.device))
            fit_head(heads[-1], Head() if name == PROBE else self.head, codes)
            seconds.append(time.perf_counter() - start)
        return {
            name: Outcome(scored, len(head.weight), own + sum(coder.seconds[key] for key in members[name]))
            for name, scored, head, own in zip(names, coder.scores(test, *heads), heads, seconds)
        }

    def finetune(self, trainer: Callable[[], Trainer], train: Split, test: Split, classes: int) -> Outcome:
        """A copy of the first classifier, or else of the first network, trained on nearly whole images."""
        start, side = time.perf_counter(), self.grid.image_size
        network = self.networks[(classifiers(self.networks) or list(self.networks))[0]]
        crops = RandomPatches(side, tuple(range(side * 3 // 4, side + 1)), 1, network.view(self.grid).resolution)
        model, fresh = PatchClassifier(copy.deepcopy(network.backbone), patches=crops, classes=classes), trainer()
        fresh.fit(model, loaders.shuffled(train.loader, model, self.seed))
        return Outcome(
            model.scored(test.loader, Runtime.of(fresh)), network.backbone.width, time.perf_counter() - start
        )
