"""What the rest of the package asks of a network."""

from abc import ABC, abstractmethod
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any, Literal

from torch import Tensor, nn

from patchnet.images.twins import Seen


@dataclass(frozen=True)
class Origin:
    """Plain data that rebuilds a backbone."""

    architecture: str | None  # a timm name; None for a user's own module
    options: dict[str, Any]
    mean: list[float]
    std: list[float]
    classes: list[str]  # the names of its logits; empty if they have none
    resolution: int
    # How its layers are reached. Trials decide that once, on the real weights; `format 1` means as that format did.
    layers: Literal["unknown", "children", "blocks", "intermediates", "one", "format 1"] = "unknown"
    text: dict[str, Any] = field(default_factory=dict)  # of an image-text network: its source, pooling and logit scale


class Backbone(nn.Module, ABC):
    """Feature maps by depth, an embedding, and logits with their names.

    Layers are numbered 0 to `last`. Their outputs are in the network's own layout, and number `last + 1` is the
    embedding (B, width), so a frozen stretch can be cached and the rest run from there.
    """

    origin: Origin
    channels: list[int]  # of each layer's map
    width: int  # of the embedding
    window_width: int  # of a window's descriptor on the last layer
    classes: int  # 0 without a classifier
    stride: int  # pixels for each cell of the last map
    bins = 1  # a window is pooled to bins x bins cells
    tokens = False  # whether an image must be a whole number of cells wide
    class_token = False
    fixed_size = False  # whether it takes only `origin.resolution`
    resumable = False  # whether `run` can start in the middle
    pools_slowly = False  # whether windows cost so much that their descriptors are cached, and not the map
    checkpointing = False
    seen = Seen()  # the images that it has trained on in this package

    @property
    def last(self) -> int:
        return len(self.channels) - 1

    def nearest_resolution(self, wanted: int, whole_cells: bool = False) -> int:
        """The side nearest to `wanted` that it takes."""
        stride = self.stride if self.tokens or whole_cells else 1
        return self.origin.resolution if self.fixed_size else max(1, round(wanted / stride)) * stride

    @abstractmethod
    def run(self, x: Tensor, layers: Collection[int], start: int = 0) -> dict[int, Tensor]:
        """The outputs of `layers`, from RGB images in [0, 1] or else from the output of the layer before `start`."""

    @abstractmethod
    def feature_map(self, output: Tensor, layer: int) -> Tensor:
        """A layer's output as (B, h, w, channels)."""

    def poolable(self, output: Tensor) -> Tensor:
        """The last layer's output as a map (B, h, w, ...) whose means over windows `embed_windows` takes."""
        return self.feature_map(output, self.last)

    @abstractmethod
    def embed_windows(self, windows: Tensor) -> Tensor:
        """(M, bins, bins, ...) to descriptors (M, window_width)."""

    def embed_cells(self, cells: Tensor) -> Tensor:
        """Each cell (n, channels) of one image's last map as a window of its own."""
        return self.embed_windows(cells[:, None, None].expand(-1, self.bins, self.bins, -1))

    @abstractmethod
    def classify(self, descriptors: Tensor) -> Tensor:
        """(..., width) to logits (..., classes)."""

    @abstractmethod
    def weights_after(self, layer: int) -> list[nn.Parameter]:
        """The weights that the outputs up to `layer` do not depend on, without the classifier's."""

    @abstractmethod
    def classifier_weights(self) -> list[nn.Parameter]: ...

    @abstractmethod
    def replace_classifier(self, classes: list[str]) -> None: ...

    def forward(self, images: Tensor) -> Tensor:
        """The logits (B, classes) of whole images."""
        return self.classify(self.run(images, [self.last + 1])[self.last + 1])
