"""The scene classifier as a LightningModule."""

import os
import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from patchnet import checkpoint, files, recipes
from patchnet.backbones import Backbone
from patchnet.backbones.open_clip_models import embed_texts, release_text_tower
from patchnet.data import loaders
from patchnet.data.plan import FitData
from patchnet.data.stage import epoch_loader
from patchnet.errors import PatchNetError
from patchnet.features.runtime import Runtime
from patchnet.features.stream import Batch, FeatureStream
from patchnet.inference import prediction
from patchnet.inference.explanation import Explanation, explain
from patchnet.inference.export import export_onnx
from patchnet.inference.pictures import Pictures
from patchnet.nn.assembly import Networks, assemble
from patchnet.nn.encoder import CLASS_NAMES, Encoder, Features
from patchnet.nn.model import PREFIX, Modules, SceneModel, rebuild_encoder
from patchnet.ops import Backend
from patchnet.random_patches import RandomPatches
from patchnet.settings import Branch, Cache, Finetune, Grid, Head, build, plain
from patchnet.tasks.base import LOGGED, Task
from patchnet.tasks.closed_form import ClosedForm
from patchnet.tasks.end_to_end import PARTS, EndToEnd, trained_depths
from patchnet.tasks.epochs import cross_validated
from patchnet.tasks.metrics import Scored
from patchnet.tasks.optimised import Groups, MakeOptimizer, MakeScheduler
from patchnet.words import Words, class_texts, vocabulary

Settings = Mapping[str, Any] | None


class SceneClassifier(Task):
    """Branches over PatchNets, joined under a linear head. With no arguments it is the `default` recipe.

    `patchnet.fit` fits it in closed form. Under a Trainer it does that first, if it must, then trains end to end.
    After that, `kept_epoch` is the epoch whose weights it has, and 0 is the start.

    Args:
        networks: A backbone's name, a module or a PatchNet; or a mapping from names to those or to `Network` settings.
        branches: `Branch` settings by name, or the name of a baseline; by default, VSAD and the whole-image feature.
        grid: The patches.
        head: The classifier.
        finetune: What end-to-end training changes, and how fast.
        cache: Where features are kept, and how many.
        seed: Of the sample that codebooks are fitted to, and of their starting points.
        words: The vocabulary of an image-text network: a list, or a file with one on each line.
        prompts: What a class name means, as in {"k1": "a kitchen"}.
        backend: Of the aggregation layers.
        optimizer: Makes an optimiser from parameter groups, in place of Adam.
        lr_scheduler: Makes a scheduler from that optimiser.
    """

    def __init__(
        self,
        networks: Networks | Encoder = None,
        branches: Mapping[str, Branch | Settings] | str | None = None,
        grid: Grid | Settings = None,
        head: Head | Settings = None,
        finetune: Finetune | Settings = None,
        cache: Cache | Settings = None,
        seed: int = 0,
        words: Words = None,
        prompts: Mapping[str, str] | None = None,
        backend: Backend = "auto",
        optimizer: MakeOptimizer = None,
        lr_scheduler: MakeScheduler = None,
    ) -> None:
        super().__init__(optimizer, lr_scheduler)
        self.head_settings, self.finetune = build(Head, head), build(Finetune, finetune)
        self.cache, self.seed, self.balanced = build(Cache, cache), seed, self.head_settings.prior == "balanced"
        self.prompts = {str(name): str(text) for name, text in (prompts or {}).items()}
        self.model = SceneModel(assemble(networks, branches, grid, words, self.head_settings.names, self.cache)).eval()
        if self.prompts and CLASS_NAMES not in self.model.encoder.branches:
            raise PatchNetError(
                "`prompts` need an image-text network, such as that of the default recipe, and head.names."
            )
        self.words = None if words is None else vocabulary(words)
        self.model.encoder.use_backend(backend)
        self.training_state: EndToEnd | None = None
        self.kept_epoch: int | None = None
        self.val_scores: Scored | None = None  # of the last training, and not flattered by its choice of an epoch

    @classmethod
    def from_recipe(cls, recipe: str | os.PathLike[str], **overrides: Any) -> Self:
        """The model of a shipped recipe or a YAML file. Dicts among `overrides` are merged into its settings."""
        return cls(**recipes.merged(recipes.of_fit(recipe)["model"], overrides))

    @classmethod
    def from_names(cls, classes: Sequence[str], **arguments: Any) -> Self:
        """A model that knows its classes by their names alone. Its probabilities are not calibrated."""
        classifier, classes = cls(**arguments), [files.tidy(str(name)) for name in classes]
        if len(set(classes) - {""}) < max(2, len(classes)):
            raise PatchNetError("Give two or more different class names, as in [kitchen, bedroom].")
        if (vectors := classifier.name_vectors(classes)) is None or not vectors.any(1).all():
            raise PatchNetError("Names alone need an image-text network, and a word or a prompt for every class.")
        classifier.model.know_by_names(classes, vectors)
        return classifier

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

        Modules of your own must be passed again as `modules`. `overrides` may set the arguments from `head` on.
        """
        content = checkpoint.load(checkpoint_path, "scene")
        settings = {key: content["patchnet"][key] for key in ("head", "finetune", "seed", "prompts")}
        classifier = cls(rebuild_encoder(content["patchnet"], modules), **recipes.merged(settings, overrides))
        classifier.model.restore(content)
        return classifier.to(map_location or "cpu").eval()

    @property
    def classes(self) -> list[str]:
        return self.model.classes

    @property
    def image_size(self) -> int:
        return self.model.encoder.image_size

    @property
    def backbones(self) -> list[Backbone]:
        return [network.backbone for network in self.model.encoder.networks.values()]

    @property
    def lr(self) -> float:
        """The highest of the `finetune` rates. Setting it, as Lightning's `lr_find` does, scales them all."""
        return max(getattr(self.finetune, part) for part in PARTS)

    @lr.setter
    def lr(self, rate: float) -> None:
        self.finetune = replace(
            self.finetune, **{part: getattr(self.finetune, part) * rate / self.lr for part in PARTS}
        )

    def settings(self) -> dict[str, Any]:
        """Its arguments as plain data, with all defaults spelled out."""
        own = {"head": plain(self.head_settings), "finetune": plain(self.finetune), "seed": self.seed}
        return {**self.model.settings(), **own, "words": self.words, "prompts": self.prompts}

    def name_vectors(self, classes: Sequence[str]) -> Tensor | None:
        """(C, D): an image's embedding times these is the logits of the class names. None if they say nothing."""
        try:
            branch, texts = self.model.encoder.branches.get(CLASS_NAMES), class_texts(classes, self.prompts)
            if branch is None or not any(texts):
                return None
            backbone: Any = self.model.encoder.networks[branch.sources[0][0]].backbone
            found = embed_texts(backbone, list(chain(*texts)), self.cache).split([len(own) for own in texts])
            return backbone.origin.text["scale"] * normalize(torch.stack([own.sum(0) for own in found]))
        finally:
            release_text_tower()

    def header(self) -> dict[str, Any]:
        self.model.require_fitted()
        return checkpoint.header("scene", {**self.model.description(), **self.settings()})

    def forward(self, images: Tensor | Features) -> Tensor:
        """RGB images (B, 3, H, W) in [0, 1] to class scores (B, C): logits among the known classes."""
        return self.model(images)

    def predict(self, pictures: Pictures, top_k: int = 1, threshold: float = 0.0) -> list[prediction.Prediction]:
        """Label files, folders, PIL images, arrays or tensors. Below `threshold`, the label is "unsure"."""
        return list(prediction.predict(self.model, pictures, top_k, threshold))

    def embed(self, pictures: Pictures, dimensions: int | None = None) -> np.ndarray:
        """Codes of unit length, one row for each picture, for retrieval."""
        return np.concatenate([codes for _, codes in prediction.embed(self.model, pictures, dimensions)])

    def fingerprint(self) -> str:
        """Codes can be compared only with those of a model that has the same."""
        return self.model.fingerprint()

    def explain(self, pictures: Pictures, label: str | None = None) -> list[Explanation]:
        """Why each picture scores as it does for `label`, by default for its top class."""
        return list(explain(self.model, pictures, label))

    def export(self, path: str | os.PathLike[str]) -> None:
        """Write one ONNX file, from pixels to probabilities."""
        export_onnx(self.model, path)

    def fit_closed_form(
        self, data: FitData, runtime: Runtime, hold_out: bool, depths: Mapping[str, int] = {}
    ) -> tuple[Tensor, Scored]:
        """Stage 2 by itself. Gives the training and validation rows that are new to the networks, and their scores."""
        texts, roles = self.name_vectors(data.plan.classes), data.plan.closed_form(hold_out)
        closed = ClosedForm(self.model.encoder, data, self.cache, runtime, depths)
        closed.encode(roles.fitted, self.seed)
        fitted = closed.head(list(self.model.encoder.branches), roles, self.head_settings, texts)
        self.model.head, self.model.classes = fitted.head, list(data.plan.classes)
        new = ~data.plan.memorised[closed.rows]
        return closed.rows[new], fitted.held_out.subset(new)

    def setup(self, stage: str) -> None:
        if stage != "fit":
            names = getattr(loaders.datamodule_of(self.trainer), "classes", None)
            return self.check_classes(names and [str(name) for name in names])
        data, runtime, depths = self.trainer_data(), Runtime.of(self.trainer), trained_depths(self.model, self.finetune)
        if not self.to(runtime.device).classes:
            self.fit_closed_form(data, runtime, True, depths)
        self.model.seen = self.model.seen.joined(self.trained_on, data.seen(data.plan.train | data.plan.val))
        stream = FeatureStream(self.model.encoder, data.source, self.cache, runtime, depths)
        self.training_state, self.history = EndToEnd(self.model, self.finetune, stream, self.balanced), []
        self.trainer.num_sanity_val_steps = sys.maxsize  # the start is a candidate, and is validated like any epoch

    def teardown(self, stage: str) -> None:
        if (state := self.training_state) is not None and self.data is not None:
            self.on_train_end()  # a run resumed after its last epoch skips the training hooks
            self.kept_epoch = state.best.get("epoch", self.current_epoch)
            self.val_scores = cross_validated(state.validations, self.balanced) if state.validations else None
            for backbone in self.backbones if self.kept_epoch else ():
                if any(weight.requires_grad for weight in backbone.parameters()):
                    backbone.seen = backbone.seen.joined(self.data.seen(self.data.plan.train))
        self.training_state = self.data = None

    def cached_loader(self, split: str) -> loaders.Loader | None:
        if self.training_state is None or self.data is None or split == "test":
            return None
        (source, plan), is_train = self.data, split == "train"
        rows = plan.training.fitted if is_train else plan.training.tuned
        if source.hooks or not len(rows) or (is_train and (source.augments or self.finetune.augment)):
            return None
        return epoch_loader(source, rows, self.training_state.stream.read, self, self.seed if is_train else None)

    def on_before_batch_transfer(self, batch: Any, dataloader_idx: int) -> Any:
        """Another's loader has decoded its images already; swap them for their features where those are cached."""
        if self.training_state is None or isinstance(batch, Batch) or (self.trainer.training and self.finetune.augment):
            return batch
        return self.training_state.stream.looked_up(*loaders.unpack(batch)) or batch

    def image_scores(self, batch: Any) -> Scored:
        self.model.require_fitted()
        inputs, labels = self._inputs(batch)
        codes = self.model.encoder(inputs)
        return Scored(self.model.head(codes), labels, self.model.head.familiar(codes))

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        inputs, labels = self._inputs(batch)
        if self.finetune.augment:
            inputs = RandomPatches.nearly_whole(self.image_size, self.image_size, jitter=0.2)(inputs)[:, 0]
        scores, patch_logits = self._state.logits(inputs)
        targets = labels
        if isinstance(batch, Batch) and (taught := self.trainer_data().plan.targets) is not None:
            labels = (targets := taught[batch.rows].to(self.device, non_blocking=True)).argmax(1)
        loss = self.class_loss(scores, targets)
        for logits in patch_logits:
            loss = loss + self.finetune.patch_loss / len(patch_logits) * self.class_loss(logits, targets)
        return self.watched(loss, scores, labels)

    def predict_step(self, batch: Any, batch_idx: int) -> Tensor:
        return self.model.probabilities(batch if isinstance(batch, Tensor) else batch[0])

    def validated(self, scored: Scored) -> Scored:
        is_start = self.trainer.sanity_checking
        if is_start and self._state.validations:  # of a resumed training, which has its start already
            return scored
        scored = self._state.consider(scored, 0 if is_start else self.current_epoch + 1)
        if is_start:  # Lightning logs nothing of a sanity check
            figures = scored.figures()
            self.history.append({"epoch": 0, "val_accuracy": figures["accuracy"], "val_loss": figures["loss"]})
            for logger in self.loggers:
                logger.log_metrics({"epoch": -1, **{f"val/{name}": figures[name] for name in LOGGED}}, 0)
        return scored

    def parameter_groups(self) -> Groups:
        return self._state.groups(self.finetune)

    def own_optimizer(self, groups: Groups) -> torch.optim.Optimizer:
        return torch.optim.Adam(groups, fused=self.can_fuse)

    def on_train_end(self) -> None:
        self.model.load_state_dict(self._state.best.get("state", {}), strict=False)

    def on_save_checkpoint(self, content: dict[str, Any]) -> None:
        super().on_save_checkpoint(content)
        if (state := self.training_state) is not None:
            content.update(best=state.best, validations=[tuple(scored) for scored in state.validations])

    def on_load_checkpoint(self, content: dict[str, Any]) -> None:
        super().on_load_checkpoint(content)
        self.model.restore(content)
        state = {
            key: x for key, x in content["state_dict"].items() if key.startswith(PREFIX) or key in self.state_dict()
        }
        content["state_dict"] = {**self.state_dict(), **state}
        if self.training_state is not None:
            self._state.best = content.get("best", {})
            self._state.validations = [Scored(*parts) for parts in content.get("validations", [])]

    @property
    def _state(self) -> EndToEnd:
        assert self.training_state is not None
        return self.training_state

    def _inputs(self, batch: Any) -> tuple[Any, Tensor]:
        return (self._state.stream.features(batch), batch.labels) if isinstance(batch, Batch) else loaders.unpack(batch)
