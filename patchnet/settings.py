"""The settings of a model and of its training, as plain data. Wherever one is asked for, a dict will do."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, is_dataclass
from numbers import Integral, Real
from types import UnionType
from typing import Any, Literal, TypeVar, get_args, get_origin, get_type_hints

from patchnet.errors import PatchNetError
from patchnet.random_patches import RandomPatches

T = TypeVar("T")


@dataclass(frozen=True)
class Network:
    """A PatchNet.

    Args:
        backbone: A timm model's name, or a `pretrain` run or checkpoint.
        pretrained: Download timm's weights.
        weights: A local file of weights to use instead.
        resolution: Side of the whole image as the network sees it.
        patch_resolution: Side of a patch as the network sees it; null pools all patches from the whole image's map.
        crops: Run every patch through the network, instead of pooling it from a shared map.
        depth: How many of the last blocks end-to-end training changes.
    """

    backbone: str = "resnet18.tv_in1k"
    pretrained: bool = True
    weights: str | None = None
    resolution: int = 224
    patch_resolution: int | None = 128
    crops: bool = False
    depth: int = 0

    def __post_init__(self) -> None:
        _require(8 <= self.resolution <= 4096, "resolution must be 8 to 4096")
        _require(self.patch_resolution is None or self.patch_resolution >= 8, "patch_resolution must be 8 or more")
        _require(not self.crops or self.patch_resolution is not None, "crops need a patch_resolution")
        _require(self.depth >= 0, "depth cannot be negative")


@dataclass(frozen=True)
class Branch:
    """One code: where its descriptors come from, and how they are projected and aggregated.

    Args:
        encoding: The aggregation layer.
        network: The network that gives descriptors; null for the first.
        region: The grid's patches, the whole image, or the cells of the whole image's feature map.
        descriptor: The network's features, or a function of its logits.
        layer: How deep the features lie, as a share of the blocks; 1 is the last hidden layer.
        sizes: The patch sizes to use; null for all of the grid's.
        assignments: The network whose probabilities assign patches in VSAD; null for the first with a classifier.
        width: Dimensions after PCA; null for no PCA.
        whiten: Power of PCA whitening, from 0 to 1.
        codewords: K, at most the number of classes for VSAD.
        selection: How VSAD picks its codewords.
        order: 1 for first-order terms alone, in VSAD and the Fisher vector.
        root: Take the signed square root.
        per_codeword: Normalise each codeword's part too.
    """

    encoding: Literal["vsad", "fisher", "vlad", "soft-vlad", "dirichlet", "average"] = "vsad"
    network: str | None = None
    region: Literal["patches", "whole", "cells"] = "patches"
    descriptor: Literal[
        "features", "log-features", "logits", "probabilities", "log-probabilities", "log-ratios", "root-probabilities"
    ] = "features"
    layer: float = 1.0
    sizes: tuple[int, ...] | None = None
    assignments: str | None = None
    width: int | None = 100
    whiten: float = 0.0
    codewords: int = 256
    selection: Literal["discriminative", "random"] = "discriminative"
    order: Literal[1, 2] = 2
    root: bool = True
    per_codeword: bool = False

    def __post_init__(self) -> None:
        if self.sizes is not None:
            object.__setattr__(self, "sizes", tuple(self.sizes))
        _require(
            self.codewords >= 1 and (self.width is None or self.width >= 1), "codewords and width must be positive"
        )
        _require(0 < self.layer <= 1 and 0 <= self.whiten <= 1, "layer and whiten must lie between 0 and 1")
        _require(self.encoding != "vsad" or self.region == "patches", "VSAD needs region: patches")


@dataclass(frozen=True)
class Head:
    """The linear classifier.

    Args:
        kind: Ridge regression, which tunes itself, or the papers' one-vs-all SVM.
        cost: The SVM's C.
        rank: Reduce each code to this many principal components first.
    """

    kind: Literal["ridge", "svm"] = "ridge"
    cost: float = 1.0
    rank: int | None = None

    def __post_init__(self) -> None:
        _require(self.cost > 0 and (self.rank is None or self.rank >= 1), "the head's cost and rank must be positive")


@dataclass(frozen=True)
class Finetune:
    """End-to-end training, with Adam. A rate of 0 freezes its part.

    Args:
        head: Learning rate of the head.
        codebook: Learning rate of the aggregation layers.
        projection: Learning rate of the PCA directions.
        assignments: Learning rate of the classifiers whose logits the branches read.
        backbone: Learning rate of the last `depth` blocks of each network.
        patch_loss: Weight of the loss that gives each patch its image's label.
        refit_head: Solve a trainable head again after each epoch.
        augment: Crop and mirror at random. Frozen features then cannot be cached.
        checkpointing: Recompute activations in the backward pass, to save memory.
        compile: Use torch.compile.
    """

    head: float = 1e-5
    codebook: float = 1e-3
    projection: float = 1e-4
    assignments: float = 1e-4
    backbone: float = 1e-4
    patch_loss: float = 0.0
    refit_head: bool = True
    augment: bool = False
    checkpointing: bool = False
    compile: bool = False

    def __post_init__(self) -> None:
        rates = (self.head, self.codebook, self.projection, self.assignments, self.backbone, self.patch_loss)
        _require(min(rates) >= 0, "learning rates and patch_loss cannot be negative")


@dataclass(frozen=True)
class Schedule:
    """How a PatchNet is optimised under weak supervision.

    Args:
        optimiser: AdamW, or SGD with momentum 0.9.
        rate: Peak learning rate.
        weight_decay: On matrices and kernels only.
        decay_every: Cut the rate tenfold after each so many steps; null for a short warm-up and a cosine.
        smoothing: Label smoothing.
        checkpointing: Recompute activations in the backward pass, to save memory.
        compile: Use torch.compile.
    """

    optimiser: Literal["adamw", "sgd"] = "adamw"
    rate: float = 3e-4
    weight_decay: float = 0.05
    decay_every: int | None = None
    smoothing: float = 0.1
    checkpointing: bool = False
    compile: bool = False

    def __post_init__(self) -> None:
        _require(self.rate > 0 and self.weight_decay >= 0, "rate must be positive and weight_decay not negative")
        _require(self.decay_every is None or self.decay_every > 0, "decay_every must be positive")


@dataclass(frozen=True)
class Weak:
    """Weak supervision before the closed form, on the data's own images.

    Args:
        network: The network to train; null for the first.
        epochs: 0 skips the stage.
        schedule: The optimiser and its rates.
        patches: How training patches are drawn.
    """

    network: str | None = None
    epochs: int = 0
    schedule: Schedule = field(default_factory=Schedule)
    patches: RandomPatches = field(default_factory=RandomPatches)

    def __post_init__(self) -> None:
        object.__setattr__(self, "schedule", build(Schedule, self.schedule))
        object.__setattr__(self, "patches", build(RandomPatches, self.patches))
        _require(self.epochs >= 0, "weak.epochs cannot be negative")


@dataclass(frozen=True)
class Cache:
    """The feature cache on disk.

    Args:
        dir: Its folder; null for $PATCHNET_CACHE, or else the user's cache folder.
        max_gb: Its size. The features that were used longest ago make room.
    """

    dir: str | None = None
    max_gb: float = 50.0


@dataclass(frozen=True)
class Tracking:
    """Logging to wandb. Without a project, the run stays offline in the run folder.

    Args:
        project: Log online, to this project.
        entity: The team or user that owns it.
        name: The run's name.
        images: Also log photographs: the most confident mistakes.
        model: Also log the checkpoint as an artifact.
    """

    project: str | None = None
    entity: str | None = None
    name: str | None = None
    images: bool = False
    model: bool = False


def build(kind: type[T], value: T | Mapping[str, Any] | None) -> T:
    """`value` as the settings class `kind`, with its keys, types and choices checked."""
    _require(isinstance(value, kind | Mapping | None), f"expected a {kind.__name__} or a dict, not {value!r}")
    hints, given = get_type_hints(kind), dict(value or {}) if isinstance(value, Mapping | None) else vars(value)
    for key, item in given.items():
        _require(key in hints, f"{kind.__name__} has no setting {key!r}; it has {', '.join(hints)}")
        wanted = (
            f"one of {get_args(hints[key])}"
            if get_origin(hints[key]) is Literal
            else getattr(hints[key], "__name__", hints[key])
        )
        _require(_fits(item, hints[key]), f"{key} must be {wanted}, not {item!r}")
    return kind(**given)


def _fits(value: Any, hint: Any) -> bool:
    origin, parts = get_origin(hint), get_args(hint)
    if origin is Literal:
        return value in parts
    if origin is UnionType:
        return any(_fits(value, part) for part in parts)
    if origin is tuple:
        return isinstance(value, list | tuple | range) and all(_fits(item, parts[0]) for item in value)
    if is_dataclass(hint):
        return True  # it is built in its turn
    return isinstance(value, {int: Integral, float: Real, str: str | os.PathLike}.get(hint, hint))  # type: ignore[arg-type]


def plain(value: Any) -> Any:
    """Settings as the dicts, lists and scalars that YAML, JSON and a checkpoint hold."""
    if is_dataclass(value):
        value = {known.name: getattr(value, known.name) for known in fields(value)}
    if isinstance(value, Mapping):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return value if isinstance(value, str | int | float | None) else str(value)


def _require(condition: bool, message: str) -> None:
    if not condition:
        raise PatchNetError(f"Bad setting: {message}.")
