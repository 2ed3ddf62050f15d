"""Stage 1: a PatchNet under weak supervision."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any, Self

import torch
from timm.scheduler import StepLRScheduler
from timm.scheduler.scheduler import Scheduler
from torch import Tensor, nn

from patchnet import checkpoint
from patchnet.backbones import Backbone, load_backbone
from patchnet.backbones.loading import restored_backbone
from patchnet.data import loaders
from patchnet.images import check_range
from patchnet.images.twins import Seen
from patchnet.random_patches import RandomPatches
from patchnet.settings import Network, Patches, Schedule, build, plain
from patchnet.tasks.base import Task
from patchnet.tasks.optimised import Groups, MakeOptimizer, MakeScheduler

FRESH_HEAD_RATE = 10  # under AdamW, a new classifier learns this much faster than the pretrained layers below it


class PatchClassifier(Task):
    """Trains a network to give each patch its image's label. Its checkpoint serves as a backbone.

    A batch is whole images (B, 3, H, W), which it cuts with `patches`, or ready patches (B, P, 3, h, w), with labels.

    Args:
        backbone: A timm model's name, an earlier `pretrain` run, or a module.
        pretrained: Start from timm's weights instead of from scratch.
        weights: A local file of weights to start from.
        schedule: The optimiser and its rates.
        patches: How to cut whole images, unless a RandomPatchDataModule says so.
        classes: The class names or their number; by default, the training data's.
        optimizer: Makes an optimiser from parameter groups, in place of the schedule's.
        lr_scheduler: Makes a scheduler from that optimiser.
    """

    def __init__(
        self,
        backbone: str | os.PathLike[str] | nn.Module = Network.backbone,
        pretrained: bool = True,
        weights: str | None = None,
        schedule: Schedule | Mapping[str, Any] | None = None,
        patches: Patches | Mapping[str, Any] | None = None,
        classes: Sequence[str] | int | None = None,
        optimizer: MakeOptimizer = None,
        lr_scheduler: MakeScheduler = None,
    ) -> None:
        super().__init__(optimizer, lr_scheduler)
        self.schedule, self.patches = build(Schedule, schedule), build(RandomPatches, patches)
        source = backbone if isinstance(backbone, nn.Module) else os.fspath(backbone)
        self.backbone: Backbone = load_backbone(source, pretrained, weights, Network.resolution)
        self.backbone.checkpointing, self.balanced = self.schedule.checkpointing, self.schedule.prior == "balanced"
        self.head_rate = FRESH_HEAD_RATE if (pretrained or weights) and self.schedule.optimiser == "adamw" else 1
        self._classes: list[str] = []
        self._logits = torch.compile(self.backbone.forward) if self.schedule.compile else self.backbone.forward
        if classes is not None:
            self.set_classes([str(name) for name in (range(classes) if isinstance(classes, int) else classes)])

    @classmethod
    def load_from_checkpoint(  # type: ignore[override]
        cls, checkpoint_path: str | os.PathLike[str], map_location: Any = "cpu", modules: nn.Module | None = None
    ) -> Self:
        """The model in a run folder or checkpoint. A module of your own must be passed again as `modules`."""
        content = checkpoint.load(checkpoint_path, "patch")
        backbone, settings = restored_backbone(content, modules), content["patchnet"]
        model = cls(
            backbone, schedule=settings["schedule"], patches=settings["patches"], classes=backbone.origin.classes
        )
        return model.to(map_location or "cpu").eval()

    @property
    def classes(self) -> list[str]:
        return self._classes

    @property
    def image_size(self) -> int:
        return self.patches.image_size

    @property
    def backbones(self) -> list[Backbone]:
        return [self.backbone]

    @property
    def lr(self) -> float:
        """The schedule's rate, under the name that Lightning's `lr_find` sets."""
        return self.schedule.rate

    @lr.setter
    def lr(self, rate: float) -> None:
        self.schedule = replace(self.schedule, rate=rate)

    def settings(self) -> dict[str, Any]:
        architecture = self.backbone.origin.architecture
        return {"backbone": architecture, "schedule": plain(self.schedule), "patches": plain(self.patches)}

    def header(self) -> dict[str, Any]:
        origin, seen = asdict(self.backbone.origin), self.backbone.seen._asdict()
        return checkpoint.header("patch", {"origin": origin, "seen": seen, **self.settings()})

    def set_classes(self, classes: list[str]) -> None:
        if classes and self.backbone.origin.classes != classes:
            self.backbone.replace_classifier(classes)
        self._classes = classes

    def take_patches(self, datamodule: object) -> None:
        if isinstance(patches := getattr(datamodule, "patches", None), RandomPatches):
            self.patches = patches

    def setup(self, stage: str) -> None:
        if stage != "fit":
            return
        self.take_patches(datamodule := loaders.datamodule_of(self.trainer))
        train = None if self.data else loaders.loaders_in_fit(self.trainer).get("train")
        names = train and loaders.indices(train) is None and (self.classes or loaders.class_names(datamodule, train))
        if names:  # a stream may be endless, so it is not read ahead where its classes are known
            classes, seen = names, Seen(complete=False)
        else:
            data = self.trainer_data()
            classes, seen = list(data.plan.classes), data.seen(data.plan.training.fitted)
        self.set_classes(classes)
        self.backbone.seen = self.backbone.seen.joined(seen)
        self.train().requires_grad_(True)

    def forward(self, images: Tensor) -> Tensor:
        """Logits (B, P, C) of each patch."""
        patches = images if images.ndim == 5 else self.patches(images, self.training)
        flat = patches.flatten(0, 1)
        # BatchNorm cannot train on one value, which a last batch of one patch may come down to.
        logits = self._logits(torch.cat([flat, flat.flip(-1)]) if self.training and len(flat) == 1 else flat)
        return logits[: len(flat)].unflatten(0, patches.shape[:2]).float()

    def image_scores(self, batch: Any) -> tuple[Tensor, Tensor]:
        images, labels = loaders.unpack(batch)
        return _vote(self(images)), labels

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        images, labels = loaders.unpack(batch)
        if batch_idx == 0:
            check_range(images)
        logits = self(images)
        self.log("train/patch_accuracy", (logits.argmax(2) == labels[:, None]).float().mean(), batch_size=len(labels))
        return self.watched(self.class_loss(logits, labels, self.schedule.smoothing), _vote(logits.detach()), labels)

    def parameter_groups(self) -> Groups:
        head, schedule, groups = set(self.backbone.classifier_weights()), self.schedule, dict[str, Any]()
        for weight in self.parameters():
            name = ("classifier" if weight in head else "backbone") + "-no-decay" * (weight.ndim <= 1)
            rate, decay = (
                schedule.rate * (self.head_rate if weight in head else 1),
                schedule.weight_decay * (weight.ndim > 1),
            )
            groups.setdefault(name, {"name": name, "params": [], "lr": rate, "weight_decay": decay})["params"].append(
                weight
            )
        return list(groups.values())

    def own_optimizer(self, groups: Groups) -> torch.optim.Optimizer:
        if self.schedule.optimiser == "sgd":
            return torch.optim.SGD(groups, momentum=0.9)
        return torch.optim.AdamW(groups, fused=self.can_fuse)

    def own_schedule(self, optimizer: torch.optim.Optimizer) -> Scheduler | None:
        every = self.schedule.decay_every
        return StepLRScheduler(optimizer, every, 0.1, t_in_epochs=False) if every else super().own_schedule(optimizer)


def _vote(logits: Tensor) -> Tensor:
    """The log of the patches' mean probability."""
    return logits.softmax(2).mean(1).clamp_min(1e-30).log()
