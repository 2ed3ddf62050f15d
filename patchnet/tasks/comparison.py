"""Baselines fitted and scored side by side, from one pass of the networks."""

import copy
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from lightning.pytorch import Trainer
from torch import Tensor

from patchnet.catalogue import baseline_branches
from patchnet.data.plan import FitData
from patchnet.data.stage import StageData, epoch_loader
from patchnet.features.runtime import Runtime
from patchnet.nn.branch import classifiers, resolved, roles
from patchnet.nn.encoder import Encoder
from patchnet.progress import progress
from patchnet.random_patches import RandomPatches
from patchnet.settings import Branch, Cache, Head
from patchnet.tasks.base import Task
from patchnet.tasks.closed_form import ClosedForm
from patchnet.tasks.lessons import matched_classes
from patchnet.tasks.metrics import Figures, Scored, paired_difference
from patchnet.tasks.patch_classifier import PatchClassifier
from patchnet.tasks.scene_classifier import SceneClassifier

PROBE, TEACHER = "probe", "teacher"
TIMED_SECONDS = 1.0


class Outcome(NamedTuple):
    scored: Scored
    width: int
    seconds: float  # of its own codebooks, codes and head; the networks' pass is shared
    more: Figures | None = None  # a whole model's megabytes and images a second, or a branch's changes

    def figures(self, reference: Scored | None) -> Figures:
        paired = {} if reference is None else paired_difference(self.scored.correct, reference.correct)
        own = {"code_width": self.width, "seconds": self.seconds, **(self.more or {})}
        return {**self.scored.figures(), **paired, **own}


def fitted_recipe(
    name: str, like: Task, data: FitData, runtime: Runtime, hold_out: bool = False
) -> tuple[SceneClassifier, tuple[Tensor, Scored]]:
    """A recipe in closed form, on the labelled images alone, and its held-out scores."""
    settings: dict[str, Any] = {"cache": like.cache, "head": {"prior": "balanced" if like.balanced else "data"}}
    model = SceneClassifier.from_recipe(name, **settings).to(runtime.device)
    data = FitData(data.source, replace(data.plan.unaided(), memorised=torch.zeros_like(data.plan.train)))
    return model, model.fit_closed_form(data, runtime, hold_out)


def measured(model: SceneClassifier, data: FitData, runtime: Runtime, rows: Tensor) -> Outcome:
    """A whole model's scores of these rows, among the data's classes."""
    start, plan = time.perf_counter(), data.plan
    closed = ClosedForm(model.to(runtime.device).model.encoder, data, model.cache, runtime)
    (scored,) = closed.scores(rows, model.model.head)
    scored = scored._replace(scores=scored.scores[:, matched_classes(model.model, list(plan.classes))])
    return Outcome(scored, len(model.model.head.weight), time.perf_counter() - start, cost_of(model, runtime))


def cost_of(model: SceneClassifier, runtime: Runtime) -> Figures:
    """The size of its weights, and its speed from decoded images to probabilities."""
    side, done = model.image_size, 0
    images = torch.rand(
        runtime.batch_size(len(model.model.encoder.grid)) // 2 or 1, 3, side, side, device=runtime.device
    )
    with runtime.inference():
        model.model.probabilities(images).cpu()
        start = time.perf_counter()
        while time.perf_counter() - start < TIMED_SECONDS:
            done += len(model.model.probabilities(images).cpu())
    size = sum(weight.nbytes for weight in model.model.state_dict().values())
    return {"megabytes": size / 1e6, "images_per_second": done / (time.perf_counter() - start)}


@dataclass
class Comparison:
    """What all baselines share: the networks and grid of `like`, and the settings of their heads."""

    like: Encoder
    head: Head
    cache: Cache
    seed: int = 0

    def branches(self, name: str) -> list[Branch]:
        networks, grid = self.like.networks, self.like.grid
        found = baseline_branches(name, roles(networks), grid.sizes)
        return list(dict.fromkeys(resolved(branch, networks, grid) for branch in found.values()))

    def encoder(self, names: list[str]) -> Encoder:
        """With each distinct branch once."""
        return self.like.with_branches({repr(branch): branch for name in names for branch in self.branches(name)})

    def run(self, names: list[str], runtime: Runtime, data: FitData, scored: Tensor | None) -> dict[str, Outcome]:
        """Fit the baselines as the model is fitted, and score them on these rows, or else on the validation images."""
        closed = ClosedForm(self.encoder(names), data, self.cache, runtime)
        uses, fits, seconds = data.plan.closed_form(hold_out=scored is None), [], []
        closed.encode(uses.fitted, self.seed)
        for name in progress(names, "baselines", unit="head"):
            start, head = time.perf_counter(), Head(prior=self.head.prior) if name == PROBE else self.head
            fits.append(closed.head([repr(branch) for branch in self.branches(name)], uses, head))
            seconds.append(time.perf_counter() - start)
        found = [fit.val for fit in fits] if scored is None else closed.scores(scored, *(fit.head for fit in fits))
        outcomes = {}
        for name, one, fit, own in zip(names, found, fits, seconds):
            changes = {closed.encoder.branches[key].change for key in fit.head.widths} - {""}
            own += sum(closed.seconds[key] for key in fit.head.widths)
            if one is not None:
                outcomes[name] = Outcome(
                    one, len(fit.head.weight), own, {"changes": sorted(changes)} if changes else {}
                )
        return outcomes

    def finetune(self, trainer: Callable[[], Trainer], data: FitData, scored: Tensor) -> Outcome:
        """A copy of the first classifier, or else of the first network, trained on nearly whole images."""
        start, networks, source = time.perf_counter(), self.like.networks, data.source
        network, fresh = networks[(classifiers(networks) or list(networks))[0]], trainer()
        crops = RandomPatches.nearly_whole(self.like.image_size, network.resolution(self.like.grid))
        model = PatchClassifier(copy.deepcopy(network.backbone), schedule={"prior": self.head.prior}, patches=crops)
        model.data, outer = data, source.hooks and source.hooks.trainer
        rows = data.plan.unaided().closed_form().fitted
        loaders = {"train": epoch_loader(source, rows, source.load, model, self.seed)}
        fresh.fit(model, StageData(loaders.get, source.hooks))
        if source.hooks:
            source.hooks.trainer = outer  # type: ignore[assignment]
        return Outcome(
            model.scored(source, scored, Runtime.of(fresh)), network.backbone.width, time.perf_counter() - start
        )
