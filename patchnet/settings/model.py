"""What a model is made of."""

from dataclasses import dataclass
from typing import Literal

from patchnet.settings.checking import require

MOST_PATCHES = 100_000
MOST_PIXELS = 4096

# Each encoding's layer, under patchnet.nn.
ENCODINGS = {
    "vsad": "vsad.VSAD",
    "presence": "presence.PresenceCode",
    "fisher": "fisher.FisherVector",
    "vlad": "vlad.VLAD",
    "soft-vlad": "vlad.VLAD",
    "dirichlet": "dirichlet.DirichletFisherVector",
    "average": "average.AveragePooling",
}


@dataclass(frozen=True)
class Grid:
    """Square patches of an image that is squashed to a square.

    Args:
        image_size: Side of the squashed image, in pixels.
        sizes: Sides of the patches.
        positions: Patches of each size along each side, from edge to edge.
        mirror: Add each patch's mirror image.
    """

    image_size: int = 256
    sizes: tuple[int, ...] = (64, 128, 192)
    positions: int = 10
    mirror: bool = True

    def __post_init__(self) -> None:
        object.__setattr__(self, "sizes", sizes := tuple(self.sizes))
        require(8 <= self.image_size <= MOST_PIXELS, f"image_size must be 8 to {MOST_PIXELS}, not {self.image_size}")
        require(0 < len(set(sizes)) == len(sizes), f"give one or more patch sizes, each once, not {sizes}")
        require(1 <= min(sizes) <= max(sizes) <= self.image_size, f"Patch sizes must be 1 to image_size, not {sizes}")
        require(self.positions > 0 and len(self) <= MOST_PATCHES, f"positions must give 1 to {MOST_PATCHES} patches")

    def __len__(self) -> int:
        return len(self.sizes) * (1 + self.mirror) * self.positions**2


@dataclass(frozen=True)
class Network:
    """A PatchNet.

    Args:
        backbone: A timm or open_clip name (also `hf-hub:` and `local-dir:`), or a `pretrain` run or checkpoint.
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
        require(8 <= self.resolution <= 4096, "resolution must be 8 to 4096")
        require(self.patch_resolution is None or self.patch_resolution >= 8, "patch_resolution must be 8 or more")
        require(not self.crops or self.patch_resolution is not None, "crops need a patch_resolution")
        require(self.depth >= 0, "depth cannot be negative")


@dataclass(frozen=True)
class Branch:
    """One code: where its descriptors come from, and how they are projected and aggregated.

    Args:
        encoding: The aggregation layer, by its name in ENCODINGS.
        network: The network that gives descriptors; null for the first.
        region: The grid's patches, the whole image, or the cells of the whole image's feature map.
        descriptor: The network's features, or a function of its logits.
        layer: How deep the features lie, as a share of the blocks; 1 is the last hidden layer.
        sizes: The patch sizes to use; null for all of the grid's.
        assignments: The network whose probabilities assign patches; null for the first with a classifier.
        width: Dimensions after PCA; null for no PCA.
        whiten: Power of PCA whitening, from 0 to 1.
        codewords: K, at most the number of classes or words where those are the codewords.
        selection: How VSAD picks its codewords.
        sharpness: The factor on the logits in the presence code.
        order: 1 for first-order terms alone, in VSAD and the Fisher vector.
        root: Take the signed square root.
        per_codeword: Normalise each codeword's part too.
        adapt: Keep a Fisher vector's mixture from memorising few images, by smaller sizes and a prior.
    """

    encoding: str = "vsad"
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
    sharpness: float = 0.4
    adapt: bool = True

    def __post_init__(self) -> None:
        if self.sizes is not None:
            object.__setattr__(self, "sizes", tuple(self.sizes))
        require(self.codewords >= 1 and (self.width is None or self.width >= 1), "codewords and width must be positive")
        require(0 < self.layer <= 1 and 0 <= self.whiten <= 1, "layer and whiten must lie between 0 and 1")
        require(self.sharpness > 0, "sharpness must be positive")
        require(self.encoding in ENCODINGS, f"encoding must be one of {', '.join(ENCODINGS)}, not {self.encoding!r}")


@dataclass(frozen=True)
class Head:
    """The linear classifier.

    Args:
        kind: Ridge regression, which tunes itself, or the papers' one-vs-all SVM.
        prior: Count all classes as equally likely, or take their shares in the training data.
        names: Let an image-text network read the class names, as prior knowledge.
        cost: The SVM's C.
        rank: Reduce each code to this many principal components first.
    """

    kind: Literal["ridge", "svm"] = "ridge"
    cost: float = 1.0
    rank: int | None = None
    prior: Literal["balanced", "data"] = "balanced"
    names: bool = True

    def __post_init__(self) -> None:
        require(self.cost > 0 and (self.rank is None or self.rank >= 1), "the head's cost and rank must be positive")
