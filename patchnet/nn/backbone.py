"""One interface over convolutional, window and token networks: blocks, feature maps, embedding and classifier."""

import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from patchnet.errors import PatchNetError, first_line
from patchnet.nn.own_module import recorded_calls, trial_image
from patchnet.ops import onednn


@dataclass(frozen=True)
class Origin:
    """Plain data that rebuilds a backbone."""

    architecture: str | None  # a timm name; None for a user's own module
    options: dict[str, Any]
    mean: list[float]
    std: list[float]
    classes: list[str]  # empty if they have no names
    resolution: int


class Backbone(nn.Module):
    """A timm-style `model` as a sequence of blocks.

    `run` passes images in [0, 1] through any stretch of the blocks, so that a frozen stretch can be cached. A model
    whose trunk is no plain chain counts as one block.
    """

    mean: Tensor
    std: Tensor

    def __init__(self, model: nn.Module, origin: Origin) -> None:
        super().__init__()
        self.model: Any = model
        self.origin = origin
        self.checkpointing = False
        self.seen = torch.zeros(0, dtype=torch.long)  # digests of the files that `pretrain` trained it on
        image = trial_image(model, origin.resolution)
        self.register_buffer("mean", image.new_tensor(origin.mean).view(3, 1, 1), persistent=False)
        self.register_buffer("std", image.new_tensor(origin.std).view(3, 1, 1), persistent=False)
        for parameter in model.parameters():
            if parameter.ndim == 4:
                parameter.data = parameter.data.contiguous(memory_format=torch.channels_last)
        self.prefix: int = getattr(model, "num_prefix_tokens", 0)
        self.channels_last = getattr(model, "output_fmt", None) == "NHWC"
        # VGG's first dense layer reads a 7 x 7 map, so its windows are pooled to that many bins.
        self.bins: int = getattr(getattr(model, "pre_logits", None), "input_kernel_size", 1)
        try:
            self._inspect(image)
        except (RuntimeError, AssertionError) as error:
            problem = f"{origin.architecture or 'The module'} fails at resolution {origin.resolution}"
            raise PatchNetError(f"{problem}; set one that it takes. {first_line(error)}") from error

    def _inspect(self, image: Tensor) -> None:
        with recorded_calls(self.model) as recording:
            features = self.model.forward_features(image)
            calls = list(recording)
            self.tokens = features.ndim == 3
            self.width: int = self.embed(features).shape[1]
            self.classes: int = self.classify(self.embed(features)).shape[1]
        self.whole_width = self.width + (features.shape[-1] if self.prefix else 0)
        # A ViT adds its positions in a method, between two of its children.
        positioned = hasattr(self.model, "_pos_embed") and len(calls) > 2 and calls[1].module is self.model.pos_drop
        links = zip([image, *(call.output for call in calls)], [*(call.input for call in calls), features])
        self._spans: list[list[nn.Module]] = []  # the children in each block; none if the trunk is opaque
        outputs: list[Any] = []
        if all(given is taken or (positioned and index == 1) for index, (given, taken) in enumerate(links)):
            for call in calls[:1] + calls[1 + positioned :]:
                if not self._spans or any(weight.ndim > 1 for weight in call.module.parameters()):
                    self._spans.append([])
                    outputs.append(None)
                self._spans[-1].append(call.module)
                outputs[-1] = call.output
        self._positioned = positioned
        self._outputs = [tuple(output.shape) for output in outputs or [features]]
        self.depth = len(self._outputs)
        ratio = image.shape[-1] / self.as_map(features).shape[2]
        self.stride = round(ratio) if self.tokens else 2 ** round(math.log2(ratio))

    def block_width(self, block: int) -> int:
        return self._outputs[block][-1 if self.tokens or self.channels_last else 1]

    def block_parameters(self, block: int) -> list[nn.Parameter]:
        """A block's weights. What belongs to no block, such as a ViT's positions, counts with the first."""
        if block:
            return [weight for module in self._spans[block] for weight in module.parameters()]
        later = {id(weight) for index in range(1, self.depth) for weight in self.block_parameters(index)}
        later |= {id(weight) for weight in self.classifier_parameters()}
        return [weight for weight in self.model.parameters() if id(weight) not in later]

    def classifier_parameters(self) -> list[nn.Parameter]:
        return [weight for head in self._classifiers() for weight in head.parameters()]

    def run(self, x: Tensor, start: int = 0, stop: int | None = None, keep: tuple[int, ...] = ()) -> dict[int, Tensor]:
        """The outputs of the last of blocks `start` to `stop` and of those in `keep`. Block 0 takes images."""
        stop = self.depth if stop is None else stop
        if start and x.ndim == 4 and not self.channels_last:
            x = x.contiguous(memory_format=torch.channels_last)
        outputs = {}
        for block in range(start, stop):
            if self.checkpointing and torch.is_grad_enabled():
                x = checkpoint(self._block, x, block, use_reentrant=False)
            else:
                with onednn.linear_layers(x):
                    x = self._block(x, block)
            if block in keep or block == stop - 1:
                outputs[block] = x
        return outputs

    def _block(self, x: Tensor, block: int) -> Tensor:
        if block == 0:
            x = ((x - self.mean) / self.std).to(self.mean.dtype).contiguous(memory_format=torch.channels_last)
        if not self._spans:
            return self.model.forward_features(x)
        for index, module in enumerate(self._spans[block]):
            x = module(x)
            if self._positioned and block == index == 0:
                x = self.model._pos_embed(x)
        return x

    def forward(self, images: Tensor) -> Tensor:
        """The network's own logits (B, S)."""
        return self.model.forward_head(self.run(images)[self.depth - 1])

    def as_map(self, features: Tensor) -> Tensor:
        """Any block's output as (B, h, w, channels)."""
        if features.ndim == 3:
            side = math.isqrt(features.shape[1] - self.prefix)
            return features[:, self.prefix :].unflatten(1, (side, side))
        return features if self.channels_last else features.permute(0, 2, 3, 1)

    def embed(self, features: Tensor) -> Tensor:
        """The last block's output to the last hidden layer, (B, D)."""
        return self.model.forward_head(features, pre_logits=True).flatten(1)

    def embed_windows(self, windows: Tensor) -> Tensor:
        """Pooled windows (M, bins, bins, channels) to (M, D), each passed through the head as a map of its own."""
        if self.tokens:  # the window stands in for the class token too
            return self.embed(windows[:, 0].expand(-1, self.prefix + 1, -1))
        return self.embed(windows if self.channels_last else windows.permute(0, 3, 1, 2))

    def embed_whole(self, features: Tensor) -> Tensor:
        """What a linear probe reads: the last hidden layer and, beside a class token, the mean token."""
        if not self.prefix:
            return self.embed(features)
        return torch.cat([self.embed(features), features[:, self.prefix :].mean(1)], dim=1)

    def classify(self, hidden: Tensor) -> Tensor:
        """(..., D) to logits (..., S). S is 0 for a network without a classifier."""
        with onednn.linear_layers(hidden):
            logits = [
                nn.functional.linear(hidden, head.weight.flatten(1), head.bias)
                if isinstance(head, nn.Conv2d)
                else head(hidden)
                for head in self._classifiers()
                if not isinstance(head, nn.Identity)
            ]
        return hidden[..., :0] if not logits else logits[0] if len(logits) == 1 else torch.stack(logits).mean(0)

    def replace_classifier(self, classes: list[str]) -> None:
        self.model.reset_classifier(len(classes))
        self.model.to(self.mean.device)
        self.classes = len(classes)
        options = {**self.origin.options, "num_classes": len(classes)}
        self.origin = replace(self.origin, options=options, classes=list(classes))

    def _classifiers(self) -> tuple[nn.Module, ...]:
        heads = self.model.get_classifier()
        return heads if isinstance(heads, tuple) else (heads,)  # a distilled model has two
