"""The scene classifier as a LightningModule."""

import os
from collections.abc import Mapping
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn
from torchmetrics import MetricCollection
from torchmetrics.classification import MulticlassAccuracy

from patchnet import checkpoint, recipes
from patchnet.errors import PatchNetError
from patchnet.grid import PatchGrid
from patchnet.inference import prediction
from patchnet.inference.explanation import Explanation, explain
from patchnet.inference.export import export_onnx
from patchnet.inference.pictures import Pictures
from patchnet.nn.assembly import Networks, assemble
from patchnet.nn.encoder import Frozen
from patchnet.nn.model import PREFIX, Modules, SceneModel, rebuild_networks
from patchnet.progress import log
from patchnet.random_patches import RandomPatches
from patchnet.settings import Branch, Cache, Finetune, Head, build, plain
from patchnet.tasks import loaders
from patchnet.tasks.base import Task
from patchnet.tasks.cache import digest
from patchnet.tasks.closed_form import Coder, fit_closed_form
from patchnet.tasks.end_to_end import EndToEnd, trainable_blocks
from patchnet.tasks.features import Features, Runtime, Split
from patchnet.tasks.metrics import Figures, Scored

Settings = Mapping[str, Any] | None


class SceneClassifier(Task):
    """Branches over PatchNets, joined under a linear head. With no arguments it is the `default` recipe.

    `patchnet.fit` fits it in closed form. Under a Trainer it does that first, if it must, then trains end to end.

    Args:
        networks: A backbone's name, a module or a PatchNet; or a mapping from names to those or to `Network` settings.
        branches: `Branch` settings by name, or the name of a baseline; by default, VSAD and the whole-image feature.
        grid: The patches.
        head: The classifier.
        finetune: What end-to-end training changes, and how fast.
        cache: Where features are kept, and how many.
        seed: Of the sample that codebooks are fitted to, and of their starting points.
    """

    def __init__(
        self,
        networks: Networks = None,
        branches: Mapping[str, Branch | Settings] | str | None = None,
        grid: PatchGrid | Settings = None,
        head: Head | Settings = None,
        finetune: Finetune | Settings = None,
        cache: Cache | Settings = None,
        seed: int = 0,
    ) -> None:
        super().__init__()
        self.head_settings, self.finetune, self.cache = (
            build(Head, head),
            build(Finetune, finetune),
            build(Cache, cache),
        )
        self.seed = seed
        self.model = SceneModel(assemble(networks, branches, grid)).eval()
        self.metrics = nn.ModuleDict()
        self.training_state: EndToEnd | None = None
        self.splits: tuple[Split, Split | None] | None = None  # for the next Trainer.fit, if they are read already
        self._refreshed_at = -1

    @classmethod
    def from_recipe(cls, recipe: str | os.PathLike[str], **overrides: Any) -> Self:
        """The model of a shipped recipe or a YAML file. Dicts among `overrides` are merged into its settings."""
        return cls(**recipes.merged(recipes.load(recipe).get("model", {}), overrides))

    @classmethod
    def load_from_checkpoint(  # type: ignore[override]
        cls,
        checkpoint_path: str | os.PathLike[str],
        map_location: Any = "cpu",
        modules: Modules = None,
        weights_only: bool = True,
        **overrides: Any,
    ) -> Self:
        """The model in a run folder or checkpoint; it is always read as weights only.

        Modules of your own must be passed again as `modules`. `overrides` may set `head`, `finetune` and `cache`.
        """
        content = checkpoint.load(checkpoint_path, "scene")
        described = content["patchnet"]
        settings = {key: described[key] for key in ("branches", "grid", "head", "finetune", "seed")}
        classifier = cls(rebuild_networks(described, modules), **recipes.merged(settings, overrides))
        classifier.model.restore(content)
        return classifier.to(map_location or "cpu").eval()

    @property
    def classes(self) -> list[str]:
        return self.model.classes

    @property
    def image_size(self) -> int:
        return self.model.encoder.grid.image_size

    @property
    def trained_on(self) -> Tensor:
        return torch.cat([network.backbone.seen for network in self.model.encoder.networks.values()])

    def settings(self) -> dict[str, Any]:
        """Its arguments as plain data, with all defaults spelled out."""
        described = {key: self.model.description()[key] for key in ("networks", "branches", "grid")}
        return {**described, "head": plain(self.head_settings), "finetune": plain(self.finetune), "seed": self.seed}

    def header(self) -> dict[str, Any]:
        self.model.require_fitted()
        return checkpoint.header("scene", {**self.model.description(), **self.settings()})

    def forward(self, images: Tensor | Frozen) -> Tensor:
        """Class scores (B, C), whose softmax is the probabilities, of RGB images (B, 3, H, W) in [0, 1]."""
        return self.model(images)

    def predict(self, pictures: Pictures, top_k: int = 1, threshold: float = 0.0) -> list[prediction.Prediction]:
        """Label files, folders, PIL images, arrays or tensors. Below `threshold`, the label is "unsure"."""
        return list(prediction.predict(self.model, pictures, top_k, threshold))

    def embed(self, pictures: Pictures, dimensions: int | None = None) -> np.ndarray:
        """Codes of unit length, one row for each picture, for retrieval."""
        return np.concatenate([codes for _, codes in prediction.embed(self.model, pictures, dimensions)])

    def explain(self, pictures: Pictures, label: str | None = None) -> list[Explanation]:
        """Why each picture scores as it does for `label`, by default for its top class."""
        return list(explain(self.model, pictures, label))

    def export(self, path: str | os.PathLike[str]) -> None:
        """Write one ONNX file, from pixels to probabilities."""
        export_onnx(self.model, path)

    def coder(self, runtime: Runtime, for_training: bool) -> Coder:
        """Its branches over the feature cache. For training, the cache stops before the trainable blocks."""
        self.to(runtime.device)
        self.model.encoder.trainable = trainable_blocks(self.model, self.finetune) if for_training else {}
        return Coder(Features(self.model.encoder, self.cache, runtime), self.seed)

    def saw_labels(self, classes: list[str] | None) -> bool:
        """Whether a backbone was trained on these classes, which makes leave-one-out scores too hopeful."""
        known = [network.backbone.origin.classes for network in self.model.encoder.networks.values()]
        return any(names and (set(classes) <= set(names) if classes else names[0] == "0") for names in known)

    def fit_closed_form(self, coder: Coder, train: Split, val: Split | None, classes: list[str] | None) -> Scored:
        """Stage 2 on extracted splits. Gives the scores that the head was tuned on."""
        trained = self.saw_labels(classes)
        if trained and val is None:
            log.warning("A backbone has trained on these classes and there is no validation split to calibrate on.")
        return fit_closed_form(self.model, coder, self.head_settings, train, val if trained else None, classes)

    def setup(self, stage: str) -> None:
        if stage == "fit":
            self._set_up_training()
        names = getattr(getattr(self.trainer, "datamodule", None), "classes", None)
        if self.classes and names and [str(name) for name in names] != self.classes:
            raise PatchNetError("The data's classes are not the model's; give the DataModule `classes=model.classes`.")

    def teardown(self, stage: str) -> None:
        if self.training_state is not None:  # a run resumed after its last epoch skips the training hooks
            self._training.keep_best()
        self.training_state = self.splits = None

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self._training.groups)

    def on_before_batch_transfer(self, batch: Any, dataloader_idx: int) -> Any:
        """Swap images for their cached features, where the cache has them all."""
        if self.training_state is None or (self.trainer.training and self.finetune.augment):
            return batch
        images, labels = loaders.unpack(batch)
        frozen = self._training.coder.features.cache.read([digest(image) for image in images])
        return images if frozen is None else frozen, labels

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        inputs, labels = batch[:2]
        if self.finetune.augment:
            side = self.image_size
            inputs = RandomPatches(side, tuple(range(side * 3 // 4, side + 1)), 1, side, jitter=0.2)(inputs)[:, 0]
        return self.watched(self._training.loss(inputs, labels), len(labels))

    def validation_step(self, batch: Any, batch_idx: int, split: str = "val") -> None:
        if split not in self.metrics:
            self.metrics[split] = _accuracies(len(self.classes), f"{split}/").to(self.device)
        metrics: Any = self.metrics[split]
        metrics.update(self(batch[0]), batch[1])
        self.log_dict(metrics, batch_size=len(batch[1]))

    def test_step(self, batch: Any, batch_idx: int) -> None:
        self.validation_step(batch, batch_idx, "test")

    def predict_step(self, batch: Any, batch_idx: int) -> Tensor:
        return self(batch if isinstance(batch, Tensor) else batch[0]).softmax(1)

    def on_train_start(self) -> None:
        super().on_train_start()
        self._refreshed_at = self.global_step
        self._record(0, self._training.begin(), {})

    def on_validation_start(self) -> None:
        if self.training_state is not None and self._training.bank is not None:
            with torch.inference_mode(False):
                self._refresh()

    def on_train_epoch_end(self) -> None:
        self._refresh()

    def on_train_end(self) -> None:
        self._training.keep_best()

    def on_save_checkpoint(self, content: dict[str, Any]) -> None:
        super().on_save_checkpoint(content)
        content["best"] = {} if self.training_state is None else self._training.best

    def on_load_checkpoint(self, content: dict[str, Any]) -> None:
        super().on_load_checkpoint(content)
        self.model.restore(content)
        if self.training_state is not None:
            self._training.best = content.get("best", {})
        else:
            content["state_dict"] = {key: x for key, x in content["state_dict"].items() if key.startswith(PREFIX)}

    @property
    def _training(self) -> EndToEnd:
        assert self.training_state is not None
        return self.training_state

    def _set_up_training(self) -> None:
        coder, classes = self.coder(Runtime.of(self.trainer), for_training=True), None
        if self.splits is None:
            found = loaders.Splits.of_trainer(self)
            self.splits = Split(found.train, "train"), None if found.val is None else Split(found.val, "val")
            classes = found.classes
        train, val = self.splits
        coder.features.extract(train, val)
        if not self.classes:
            self.fit_closed_form(coder, train, val, classes)
            self.model.seen = loaders.digests(getattr(self.trainer, "datamodule", None), "train", "val")
        self.history = []
        self.training_state = EndToEnd(self.model, self.finetune, self.head_settings, coder, train, val)

    def _refresh(self) -> None:
        if self._refreshed_at != self.global_step:
            self._refreshed_at, loss = self.global_step, self.epoch_loss()
            self.require_finite()
            self._record(self.current_epoch + 1, self._training.end_epoch(self.current_epoch + 1), {"loss": loss})

    def _record(self, epoch: int, figures: Figures | None, entry: dict[str, float]) -> None:
        if figures is not None:
            entry = {**entry, "val_accuracy": figures["accuracy"], "val_loss": figures["loss"]}
        if entry:
            self.history.append({"epoch": epoch, **entry})
            for logger in self.loggers:
                logger.log_metrics(self.history[-1], self.global_step)


def _accuracies(classes: int, prefix: str) -> MetricCollection:
    metrics: dict[str, Any] = {
        "accuracy": MulticlassAccuracy(classes, average="micro"),
        "mean_class_accuracy": MulticlassAccuracy(classes, average="macro"),
        "top5_accuracy": MulticlassAccuracy(classes, min(5, classes), average="micro"),
    }
    return MetricCollection(metrics, prefix=prefix, compute_groups=False)
