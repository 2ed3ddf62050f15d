"""Stage 1: a PatchNet under weak supervision."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from timm.scheduler import StepLRScheduler
from timm.scheduler.scheduler import Scheduler
from torch import Tensor, nn

from patchnet import checkpoint
from patchnet.backbones import Backbone, load_backbone
from patchnet.backbones.loading import restored_backbone
from patchnet.data import loaders
from patchnet.data.source import ImageSource
from patchnet.data.stage import ShareSampler, epoch_loader
from patchnet.errors import PatchNetError
from patchnet.images import check_range
from patchnet.images.twins import Seen
from patchnet.random_patches import RandomPatches
from patchnet.settings import Network, Patches, Schedule, build, plain
from patchnet.tasks.base import Task
from patchnet.tasks.lessons import Lesson, Lessons
from patchnet.tasks.metrics import Scored
from patchnet.tasks.optimised import Groups, MakeOptimizer, MakeScheduler
from patchnet.tasks.student import Student

FRESH_HEAD_RATE = 10  # under AdamW, a new classifier learns this much faster than the pretrained layers below it
STUDENT_RATE = 2e-3  # of a student's outputs, which start at zero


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
        self.schedule = build(Schedule, schedule)
        source = backbone if isinstance(backbone, nn.Module) else os.fspath(backbone)
        self.backbone: Backbone = load_backbone(source, pretrained, weights, Network.resolution)
        self.patches = self._suited(build(RandomPatches, patches))
        self.backbone.checkpointing, self.balanced = self.schedule.checkpointing, self.schedule.prior == "balanced"
        self.head_rate = FRESH_HEAD_RATE if (pretrained or weights) and self.schedule.optimiser == "adamw" else 1
        self._classes: list[str] = []
        self.student: Student | None = None
        self.lessons: Lessons | None = None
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
        model = cls(backbone, schedule=settings["schedule"], patches=settings["patches"])
        model.restore(content)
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
        taught = {} if self.student is None else {"taught_classes": self.classes}
        return checkpoint.header("patch", {"origin": origin, "seen": seen, **taught, **self.settings()})

    def restore(self, content: dict[str, Any]) -> None:
        """Take the classes and weights of a checkpoint of the same network."""
        described, state = content["patchnet"], content["state_dict"]
        self.set_classes(described["origin"]["classes"])
        if "taught_classes" in described:
            self._classes = described["taught_classes"]
            self.student = Student(self.backbone.width, len(self._classes), len(state["student.descriptor.bias"]))
        checkpoint.restore(self, state)
        self.backbone.seen = Seen(**described["seen"])

    def learn_from(self, lessons: Lessons, classes: list[str], seed: int) -> None:
        """From now on the network's own classifier has the teacher's words, and `student` has the classes."""
        if lessons.source.random:
            raise PatchNetError("A teacher's boxes need images that are the same each time; remove the augmentation.")
        self.student, self.lessons = Student(self.backbone.width, len(classes), len(lessons.to_words)), lessons
        self._seed = seed
        self.student.prepare(lessons, self.backbone)
        self._taught_loss = torch.compile(self.student.loss) if self.schedule.compile else self.student.loss

    @property
    def applies_hooks(self) -> bool:
        return self.lessons is not None

    def cached_loader(self, split: str) -> loaders.Loader | None:
        if self.lessons is None or split != "train":
            return None
        source, seed = self.lessons.source, self._seed
        return epoch_loader(source, self.lessons.all_rows, partial(_with_rows, source), self, seed, ShareSampler)

    def on_before_batch_transfer(self, batch: Any, dataloader_idx: int) -> Any:
        if self.lessons is None:
            return batch
        if self.trainer.training:
            return self.lessons.of(batch[0], *self.lessons.source.images(batch[1]))
        return self.lessons.source.images(batch)

    def set_classes(self, classes: list[str]) -> None:
        if self.lessons is None:  # a taught network goes on with image labels
            self.student = None
        if classes and self.student is None and self.backbone.origin.classes != classes:
            self.backbone.replace_classifier(classes)
        self._classes = classes

    def take_patches(self, datamodule: object) -> None:
        if isinstance(patches := getattr(datamodule, "patches", None), RandomPatches):
            self.patches = self._suited(patches)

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
            classes, seen = list(data.plan.classes), data.seen(data.plan.train | data.plan.unlabelled)
        self.set_classes(classes)
        self.backbone.seen = self.backbone.seen.joined(seen)
        self.train().requires_grad_(True)
        if self.schedule.depth is not None:
            trained = {*self.backbone.weights_after(self.backbone.last - self.schedule.depth), *self._heads}
            for weight in set(self.parameters()) - trained:
                weight.requires_grad_(False)

    def forward(self, images: Tensor) -> Tensor:
        """Logits (B, P, C) of each patch."""
        patches = images if images.ndim == 5 else self._patches(images)
        flat = patches.flatten(0, 1)
        if self.student is not None:
            return self.student(self.backbone, flat).unflatten(0, patches.shape[:2]).float()
        # BatchNorm cannot train on one value, which a last batch of one patch may come down to.
        logits = self._logits(torch.cat([flat, flat.flip(-1)]) if self.training and len(flat) == 1 else flat)
        return logits[: len(flat)].unflatten(0, patches.shape[:2]).float()

    def image_scores(self, batch: Any) -> Scored:
        images, labels = loaders.unpack(batch)
        return Scored(_vote(self(images)), labels, torch.ones_like(labels, dtype=torch.float32))

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        if isinstance(batch, Lesson):
            labels = torch.where(batch.labels < 0, batch.scores.argmax(1), batch.labels)
            return self.watched(*self._taught_loss(self.backbone, self.patches, batch), labels)
        images, labels = loaders.unpack(batch)
        if batch_idx == 0:
            check_range(images)
        logits = self(images)
        self.log("train/patch_accuracy", (logits.argmax(2) == labels[:, None]).float().mean(), batch_size=len(labels))
        return self.watched(self.class_loss(logits, labels, self.schedule.smoothing), _vote(logits.detach()), labels)

    def parameter_groups(self) -> Groups:
        heads, schedule, groups = set(self._heads), self.schedule, dict[str, Any]()
        head_rate = schedule.rate * self.head_rate if self.student is None else STUDENT_RATE
        for weight in (weight for weight in self.parameters() if weight.requires_grad):
            name, rate = ("classifier", head_rate) if weight in heads else ("backbone", schedule.rate)
            name, decay = (name, schedule.weight_decay) if weight.ndim > 1 else (f"{name}-no-decay", 0)
            group = groups.setdefault(name, {"name": name, "params": [], "lr": rate, "weight_decay": decay})
            group["params"].append(weight)
        return list(groups.values())

    def own_optimizer(self, groups: Groups) -> torch.optim.Optimizer:
        if self.schedule.optimiser == "sgd":
            return torch.optim.SGD(groups, momentum=0.9)
        return torch.optim.AdamW(groups, fused=self.can_fuse)

    def own_schedule(self, optimizer: torch.optim.Optimizer) -> Scheduler | None:
        every = self.schedule.decay_every
        return StepLRScheduler(optimizer, every, 0.1, t_in_epochs=False) if every else super().own_schedule(optimizer)

    @property
    def _heads(self) -> list[nn.Parameter]:
        return [*self.backbone.classifier_weights(), *(self.student.parameters() if self.student else ())]

    def _suited(self, patches: RandomPatches) -> RandomPatches:
        return replace(patches, resolution=self.backbone.nearest_resolution(patches.resolution))

    def _patches(self, images: Tensor) -> Tensor:
        """A student has learned from nearly whole images, and is scored on the whole one."""
        patches = self.patches if self.student is None else replace(self.patches, sizes=(self.image_size,))
        return patches(images, self.training)


def _with_rows(source: ImageSource, rows: list[int]) -> tuple[np.ndarray, Any]:
    rows = sorted(rows)  # so that each split's are loaded together
    return np.array(rows), source.load(rows)


def _vote(logits: Tensor) -> Tensor:
    """The log of the patches' mean probability."""
    return logits.softmax(2).mean(1).clamp_min(1e-30).log()
