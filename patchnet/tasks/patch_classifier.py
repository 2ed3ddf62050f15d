"""Stage 1: a PatchNet under weak supervision."""

import os
from collections.abc import Mapping, Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn
from torchmetrics import MeanMetric

from patchnet import checkpoint, ranks
from patchnet.errors import PatchNetError
from patchnet.images import check_range
from patchnet.nn.backbone import Backbone
from patchnet.nn.zoo import describe, load_backbone, rebuild_backbone
from patchnet.progress import progress
from patchnet.random_patches import RandomPatches
from patchnet.settings import Network, Schedule, build, plain
from patchnet.tasks import loaders
from patchnet.tasks.base import Task

FRESH_HEAD_RATE = 10  # under AdamW, a new classifier learns this much faster than the pretrained layers below it


class PatchClassifier(Task):
    """Trains a network to give each patch its image's label. Its checkpoint serves as a backbone.

    A batch is whole images (B, 3, H, W), which it cuts with `patches`, or ready patches (B, P, 3, h, w), with labels.

    Args:
        backbone: A timm model's name, an earlier `pretrain` run, or a module.
        pretrained: Start from timm's weights instead of from scratch.
        weights: A local file of weights to start from.
        schedule: The optimiser and its rates.
        patches: How to cut whole images.
        classes: The class names or their number; by default, the training data's.
    """

    def __init__(
        self,
        backbone: str | os.PathLike[str] | nn.Module = Network.backbone,
        pretrained: bool = True,
        weights: str | None = None,
        schedule: Schedule | Mapping[str, Any] | None = None,
        patches: RandomPatches | Mapping[str, Any] | None = None,
        classes: Sequence[str] | int | None = None,
    ) -> None:
        super().__init__()
        self.schedule, self.patches = build(Schedule, schedule), build(RandomPatches, patches)
        source = backbone if isinstance(backbone, nn.Module) else os.fspath(backbone)
        self.backbone: Backbone = load_backbone(source, pretrained, weights, Network.resolution)
        self.backbone.checkpointing = self.schedule.checkpointing
        self.head_rate = FRESH_HEAD_RATE if (pretrained or weights) and self.schedule.optimiser == "adamw" else 1
        self._classes: list[str] = []
        self.accuracies = nn.ModuleDict({"patch": MeanMetric(), "vote": MeanMetric()})
        self._logits = torch.compile(self.backbone.forward) if self.schedule.compile else self.backbone.forward
        if classes is not None:
            self.set_classes([str(name) for name in (range(classes) if isinstance(classes, int) else classes)])

    @classmethod
    def load_from_checkpoint(  # type: ignore[override]
        cls, checkpoint_path: str | os.PathLike[str], map_location: Any = "cpu", modules: nn.Module | None = None
    ) -> Self:
        """The model in a run folder or checkpoint. A module of your own must be passed again as `modules`."""
        content = checkpoint.load(checkpoint_path, "patch")
        described = content["patchnet"]
        backbone = rebuild_backbone(described["origin"], modules)
        model = cls(
            backbone, schedule=described["schedule"], patches=described["patches"], classes=backbone.origin.classes
        )
        checkpoint.restore(model, content["state_dict"])
        backbone.seen = described["seen"]
        return model.to(map_location or "cpu").eval()

    @property
    def classes(self) -> list[str]:
        return self._classes

    @property
    def image_size(self) -> int:
        return self.patches.image_size

    @property
    def trained_on(self) -> Tensor:
        return self.backbone.seen

    def settings(self) -> dict[str, Any]:
        architecture = self.backbone.origin.architecture
        return {"backbone": architecture, "schedule": plain(self.schedule), "patches": plain(self.patches)}

    def header(self) -> dict[str, Any]:
        return checkpoint.header(
            "patch", {"origin": describe(self.backbone), "seen": self.backbone.seen, **self.settings()}
        )

    def set_classes(self, classes: list[str]) -> None:
        if classes and self.backbone.origin.classes != classes:
            self.backbone.replace_classifier(classes)
        self._classes = classes

    def note_files(self, datamodule: object) -> None:
        self.backbone.seen = torch.cat([self.backbone.seen, loaders.digests(datamodule, "train")]).unique()

    def setup(self, stage: str) -> None:
        if stage == "fit":
            if not self.classes:
                splits = loaders.Splits.of_trainer(self)
                self.set_classes(splits.classes or _numbered_classes(splits.train))
            self.note_files(getattr(self.trainer, "datamodule", None))
            self.train().requires_grad_(True)

    def forward(self, images: Tensor) -> Tensor:
        """Logits (B, P, C) of each patch."""
        patches = images if images.ndim == 5 else self.patches(images, self.training)
        return self._logits(patches.flatten(0, 1)).unflatten(0, patches.shape[:2]).float()

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        images, labels = loaders.unpack(batch)
        if batch_idx == 0:
            check_range(images)
        logits = self(images)
        patch, vote = _hits(logits.detach(), labels)
        self.log_dict(
            {"train/patch_accuracy": patch.mean(), "train/vote_accuracy": vote.mean()}, batch_size=len(labels)
        )
        targets = labels[:, None].expand(logits.shape[:2])
        loss = nn.functional.cross_entropy(logits.mT, targets, label_smoothing=self.schedule.smoothing)
        return self.watched(loss, len(labels))

    def validation_step(self, batch: Any, batch_idx: int, split: str = "val") -> None:
        images, labels = loaders.unpack(batch)
        for (name, accuracy), hits in zip(self.accuracies.items(), _hits(self(images), labels)):
            accuracy(hits)
            self.log(f"{split}/{name}_accuracy", accuracy, prog_bar=True, batch_size=len(labels))  # type: ignore[arg-type]

    def test_step(self, batch: Any, batch_idx: int) -> None:
        self.validation_step(batch, batch_idx, "test")

    def on_train_epoch_end(self) -> None:
        entry = {"epoch": self.current_epoch + 1, "loss": self.epoch_loss()}
        vote = self.trainer.callback_metrics.get("val/vote_accuracy")
        self.history.append(entry if vote is None else {**entry, "val_accuracy": float(vote)})

    def rate_factor(self, step: int, steps: int) -> float:
        every = self.schedule.decay_every
        return super().rate_factor(step, steps) if every is None else 0.1 ** (step // every)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        schedule, head = self.schedule, {id(weight) for weight in self.backbone.classifier_parameters()}
        groups: dict[tuple[float, float], list[Tensor]] = {}
        for weight in self.backbone.parameters():
            rate = schedule.rate * (self.head_rate if id(weight) in head else 1)
            groups.setdefault((rate, schedule.weight_decay if weight.ndim > 1 else 0.0), []).append(weight)
        listed = [{"params": weights, "peak": rate, "weight_decay": decay} for (rate, decay), weights in groups.items()]
        return torch.optim.AdamW(listed) if schedule.optimiser == "adamw" else torch.optim.SGD(listed, momentum=0.9)

    def image_scores(self, images: Tensor) -> Tensor:
        """The vote: the log of the patches' mean probability."""
        return self(images).softmax(2).mean(1).clamp_min(1e-30).log()


def _hits(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """For each image: the share of its patches that are right, and whether their mean probability is."""
    patch = (logits.argmax(2) == labels[:, None]).float().mean(1)
    return patch, (logits.softmax(2).mean(1).argmax(1) == labels).float()


def _numbered_classes(loader: loaders.Loader) -> list[str]:
    batches = progress(loaders.once(loader), "labels", unit="batch")
    highest = max(ranks.gather(max((int(loaders.unpack(batch)[1].max()) for batch in batches), default=0)))
    if highest < 1:
        raise PatchNetError("A classifier needs training images of at least two classes.")
    return [str(index) for index in range(highest + 1)]
