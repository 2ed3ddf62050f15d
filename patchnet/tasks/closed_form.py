"""Stage 2: projections and codebooks from a sample, then every image's code, then the head."""

import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from patchnet import ranks
from patchnet.cache import cache_folder
from patchnet.data.plan import FitData, Roles
from patchnet.errors import NOT_FINITE, PatchNetError
from patchnet.features.codes import collect
from patchnet.features.runtime import Runtime
from patchnet.features.stream import FeatureStream
from patchnet.fitting.familiarity import fit_familiarity
from patchnet.fitting.head import Examples, fit_head
from patchnet.fitting.sampling import evenly
from patchnet.nn.encoder import CLASS_NAMES, Encoder, FeatureName, Features
from patchnet.nn.head import LinearHead
from patchnet.progress import log, progress
from patchnet.settings import Cache, Head
from patchnet.tasks.metrics import Scored

SAMPLE_IMAGES = 2048
SAMPLE_PATCHES = 50_000


class Fitted(NamedTuple):
    head: LinearHead
    held_out: Scored  # of every training and validation image, by a head that was not fitted to it
    val: Scored | None  # of those that the plan validates on


class ClosedForm:
    """Fits and runs the branches of one encoder. `seconds` adds up each branch's own time, on a CPU."""

    def __init__(
        self, encoder: Encoder, data: FitData, cache: Cache, runtime: Runtime, depths: Mapping[str, int] = {}
    ) -> None:
        self.encoder, self.plan, self.runtime, self.folder = encoder, data.plan, runtime, cache_folder(cache)
        self.stream = FeatureStream(encoder, data.source, cache, runtime, depths)
        self.rows = (data.plan.train | data.plan.val).nonzero()[:, 0]
        self.seconds: dict[str, float] = defaultdict(float)
        self.codes: dict[str, Tensor] = {}

    def encode(self, fitted: Tensor | None, seed: int) -> None:
        """Fit the branches to a sample of the `fitted` rows, if any, and code all training and validation images."""
        branches = {name: branch for name, branch in self.encoder.branches.items() if branch.needs_fit}
        if branches and fitted is not None:
            rows = fitted[evenly(self.plan.labels[fitted], SAMPLE_IMAGES, seed)]
            sample = self._sample(
                rows, list(dict.fromkeys(name for b in branches.values() for name in b.sources)), seed
            )
            for name, branch in progress(branches.items(), "codebooks", unit="branch"):
                with self._timed(name):
                    branch.fit(sample, self.plan.labels[rows], seed)
            del sample
            ranks.agree(self.encoder.branches)
        own = ranks.share(self.rows)
        self.codes = collect(self._coded(own, "codes"), own, self.encoder.widths, self.runtime, self.folder)

    def head(self, names: Sequence[str], roles: Roles, settings: Head, texts: Tensor | None = None) -> Fitted:
        """On these branches. `texts` (C, D) are the class names' vectors, for the branch of that name."""
        plan, rows, device = self.plan, self.rows, self.runtime.device
        examples, validated = self._examples(roles), torch.isin(rows, roles.validated)
        if not examples.tuned.any():
            log.warning("A network has trained on all these images, so the head is not tuned; add a validation split.")
        if texts is not None:
            own = self.codes[CLASS_NAMES]
            examples = examples._replace(prior=ranks.in_order(ranks.share(rows), own @ texts.T.to(own.device)).cpu())
        solved = [name for name in names if name != CLASS_NAMES] or list(names)
        found = fit_head([self.codes[name] for name in solved], examples, settings, device)
        head = LinearHead({name: self.encoder.widths[name] for name in names}, len(plan.classes)).requires_grad_(False)
        head.weight[: len(found.weight)], head.gains[:], head.gains[: len(solved)] = found.weight.cpu(), 0, found.gains
        if texts is not None:  # that branch comes last
            head.by_branch()[CLASS_NAMES].add_(found.prior_weight * texts.T)
        head.load_state_dict({key: getattr(found, key) for key in ("bias", "knee", "temperature")}, strict=False)
        held_out = Scored(found.scores, examples.labels, self.fit_familiarity(head, roles, texts))
        ranks.agree(head)
        val = held_out.subset(validated & found.fair)
        return Fitted(head.to(device), held_out, val if len(val.labels) else None)

    def fit_familiarity(self, head: LinearHead, roles: Roles, texts: Tensor | None) -> Tensor | None:
        """Set that part of the head, and give each row's held-out probability of being familiar."""
        branches = self.encoder.branches
        if texts is not None and branches[head.first].settings != branches[CLASS_NAMES].settings:
            texts = None
        found = fit_familiarity(self.codes[head.first], self._examples(roles), texts)
        if found is not None:
            head.load_state_dict(dict(zip(("centre", "class_means", "class_offsets"), found)), strict=False)
        return found and found.held_out

    @torch.no_grad()
    def scores(self, rows: Tensor, *heads: LinearHead) -> list[Scored]:
        """Each head's scores of these rows, from one pass."""
        own, named = ranks.share(rows), {str(index): head for index, head in enumerate(heads)}
        scores = (
            (found, {key: torch.column_stack([head(codes), head.familiar(codes)]) for key, head in named.items()})
            for found, codes in self._coded(own, "scores")
        )
        stored = collect(scores, own, dict.fromkeys(named, len(heads[0].bias) + 1), self.runtime, self.folder)
        joined = [ranks.in_order(own, x).cpu() for x in stored.values()]
        if not all(x.isfinite().all() for x in joined):
            raise PatchNetError(NOT_FINITE)
        return [Scored(x[:, :-1].clone(), self.plan.labels[rows], x[:, -1].clone()) for x in joined]

    def _examples(self, roles: Roles) -> Examples:
        plan, rows = self.plan, self.rows
        fitted, tuned = (torch.isin(rows, part) for part in roles[:2])
        targets = None if plan.targets is None else plan.targets[rows]
        return Examples(plan.labels[rows], plan.groups[rows], fitted, tuned, len(plan.classes), targets=targets)

    def _coded(self, rows: Tensor, title: str) -> Iterator[tuple[np.ndarray, dict[str, Tensor]]]:
        for found, frozen in self.stream.batches(rows, title):
            with self.runtime.inference():
                features, codes = self.encoder.compute(frozen), {}
                for name, branch in self.encoder.branches.items():
                    with self._timed(name):
                        codes[name] = branch(features)
            yield found, codes

    def _sample(self, rows: Tensor, names: list[FeatureName], seed: int) -> Features:
        """The same few patches of each named feature, for each of `rows`: (images, patches, D)."""
        own, each = rows[torch.isin(rows, ranks.share(self.rows))], -(-SAMPLE_PATCHES // len(rows))
        sample, order = {}, own.numpy()
        for found, frozen in self.stream.batches(own, "sample", keep=True):
            with self.runtime.inference():
                features = self.encoder.compute(frozen, names)
            places, picks = self.runtime.moved(torch.from_numpy(order.searchsorted(found))), dict[int, Tensor]()
            for name, bags in features.items():
                count, width = bags.shape[1:]
                if count not in picks:  # drawn by row, so that batches and ranks make no difference
                    drawn = [np.random.default_rng([seed % 2**32, row]).permutation(count)[:each] for row in found]
                    picks[count] = self.runtime.moved(torch.from_numpy(np.stack(drawn)))[..., None]
                if name not in sample:
                    sample[name] = bags.new_empty(len(own), min(each, count), width, dtype=torch.float32)
                sample[name].index_copy_(0, places, bags.take_along_dim(picks[count], 1).float())
        nothing = torch.zeros(0, device=self.runtime.device)
        return {name: ranks.in_order(own, sample.get(name, nothing)) for name in names}

    @contextmanager
    def _timed(self, name: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.seconds[name] += time.perf_counter() - start
