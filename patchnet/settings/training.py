"""How the stages that take gradient steps train."""

from dataclasses import dataclass, field
from typing import Literal

from patchnet.settings.checking import build, require


@dataclass(frozen=True)
class Patches:
    """How training patches are drawn.

    Args:
        image_size: Side of the squashed image, which `sizes` refer to.
        sizes: Patch sides, drawn with equal chance.
        count: Patches from each decoded image.
        resolution: Side that every patch is resized to.
        mirror: Mirror half of the patches.
        jitter: Largest relative change of brightness, contrast and saturation.
    """

    image_size: int = 256
    sizes: tuple[int, ...] = (64, 80, 96, 112, 128, 144, 160, 176, 192)
    count: int = 4
    resolution: int = 128
    mirror: bool = True
    jitter: float = 0.0

    def __post_init__(self) -> None:
        object.__setattr__(self, "sizes", sizes := tuple(self.sizes))
        fits = bool(sizes) and 1 <= min(sizes) <= max(sizes) <= self.image_size
        require(fits, f"Patch sizes must be 1 to image_size ({self.image_size}), not {sizes}")
        require(self.count >= 1 and self.resolution >= 8, "patches need a count of 1 and a resolution of 8 or more")
        require(0 <= self.jitter < 1, "jitter must be at least 0 and below 1")


@dataclass(frozen=True)
class Schedule:
    """How a PatchNet is optimised under weak supervision.

    Args:
        optimiser: AdamW, or SGD with momentum 0.9.
        rate: Peak learning rate.
        weight_decay: On matrices and kernels only.
        decay_every: Cut the rate tenfold after each so many steps; null for a short warm-up and a cosine.
        depth: Train only this many of the last blocks; null for all.
        smoothing: Label smoothing.
        prior: Count all classes as equally likely, or take their shares in the training data.
        checkpointing: Recompute activations in the backward pass, to save memory.
        compile: Use torch.compile.
    """

    optimiser: Literal["adamw", "sgd"] = "adamw"
    rate: float = 3e-4
    weight_decay: float = 0.05
    decay_every: int | None = None
    smoothing: float = 0.1
    prior: Literal["balanced", "data"] = "balanced"
    checkpointing: bool = False
    compile: bool = False
    depth: int | None = None

    def __post_init__(self) -> None:
        require(self.depth is None or self.depth >= 0, "depth cannot be negative")
        require(self.rate > 0 and self.weight_decay >= 0, "rate must be positive and weight_decay not negative")
        require(self.decay_every is None or self.decay_every > 0, "decay_every must be positive")


@dataclass(frozen=True)
class Weak:
    """Weak supervision before the closed form, on the data's own images.

    Args:
        network: The network to train; null for the first.
        epochs: 0 skips the stage.
        schedule: The optimiser and its rates.
        patches: How training patches are drawn.
        teacher: A `fit` run, or a recipe to fit first, that labels each patch and the unlabelled photographs.
    """

    network: str | None = None
    epochs: int = 0
    schedule: Schedule = field(default_factory=Schedule)
    patches: Patches = field(default_factory=Patches)
    teacher: str | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "schedule", build(Schedule, self.schedule))
        object.__setattr__(self, "patches", build(Patches, self.patches))
        require(self.epochs >= 0, "weak.epochs cannot be negative")


@dataclass(frozen=True)
class Finetune:
    """End-to-end training, with Adam. A rate of 0 freezes its part.

    Args:
        head: Learning rate of the head.
        codebook: Learning rate of the aggregation layers.
        projection: Learning rate of the PCA directions.
        assignments: Learning rate of the classifiers whose logits the branches read.
        backbone: Learning rate of the last `depth` blocks of each network.
        patches: The share of each image's patches that a step sees.
        dropout: The share of the code that a step drops.
        patch_loss: Weight of the loss that gives each patch its image's label.
        augment: Crop and mirror at random. Frozen features then cannot be cached.
        checkpointing: Recompute activations in the backward pass, to save memory.
        compile: Use torch.compile.
    """

    head: float = 3e-5
    codebook: float = 1e-3
    projection: float = 1e-4
    assignments: float = 1e-4
    backbone: float = 1e-4
    patch_loss: float = 0.0
    augment: bool = False
    checkpointing: bool = False
    compile: bool = False
    patches: float = 0.33
    dropout: float = 0.3

    def __post_init__(self) -> None:
        require(0 < self.patches <= 1 and 0 <= self.dropout < 1, "finetune's patches and dropout are shares of 1")
        rates = (self.head, self.codebook, self.projection, self.assignments, self.backbone, self.patch_loss)
        require(min(rates) >= 0, "learning rates and patch_loss cannot be negative")
