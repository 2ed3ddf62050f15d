"""A network with timm's public methods as a Backbone."""

import inspect
import math
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from timm.models import VisionTransformer
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from patchnet.backbones.base import Backbone, Origin
from patchnet.backbones.tracing import MISFITS, blocks_of, calls_of, reproduces, trial_image, trying, works
from patchnet.errors import PatchNetError, first_line
from patchnet.ops import onednn


class TimmBackbone(Backbone):
    """Layers come from `forward_intermediates`, or from the children where those form a plain chain.

    A chain has a layer for each block, where timm gives one for each stage. Blocks are called directly only if a trial
    has shown that this gives the model's own output.
    """

    mean: Tensor
    std: Tensor

    def __init__(self, model: nn.Module, origin: Origin) -> None:
        super().__init__()
        self.model: Any = model
        self.origin = origin
        image = trial_image(model, origin.resolution)
        self.register_buffer("mean", image.new_tensor(origin.mean).view(3, 1, 1), persistent=False)
        self.register_buffer("std", image.new_tensor(origin.std).view(3, 1, 1), persistent=False)
        for parameter in model.parameters():
            if parameter.ndim == 4:
                parameter.data = parameter.data.contiguous(memory_format=torch.channels_last)
        self.prefix: int = getattr(model, "num_prefix_tokens", 0)
        self.channels_last = getattr(model, "output_fmt", None) == "NHWC"
        # VGG's first dense layer reads a 7 x 7 map, so its windows are pooled to that many bins.
        self.bins = getattr(getattr(model, "pre_logits", None), "input_kernel_size", 1)
        try:
            with trying(model):
                self._find_layers(self._normalised(image))
                self._measure(image)
        except MISFITS as error:
            problem = f"{origin.architecture or 'The module'} fails at resolution {origin.resolution}"
            raise PatchNetError(f"{problem}; set one that it takes. {first_line(error)}") from error

    def run(self, x: Tensor, layers: Collection[int], start: int = 0) -> dict[int, Tensor]:
        with onednn.linear_layers(x):
            if not start and self.origin.layers != "children":
                return self._through_timm(self._normalised(x), layers)
            if x.ndim == 4 and not (start and self.channels_last):
                x = x.contiguous(memory_format=torch.channels_last) if start else self._normalised(x)
            outputs = {}
            for layer in range(start, max(layers) + 1):
                recompute = self.checkpointing and torch.is_grad_enabled()
                x = checkpoint(self._step, x, layer, use_reentrant=False) if recompute else self._step(x, layer)
                outputs.update({layer: x} if layer in layers else {})
            return outputs

    def forward(self, images: Tensor) -> Tensor:
        if self._last_is_final:  # a distilled network has a classifier for each of two tokens
            return self.model.forward_head(self.run(images, [self.last])[self.last])
        return self.model(self._normalised(images))

    def feature_map(self, output: Tensor, layer: int) -> Tensor:
        if output.ndim == 3:  # any class and register tokens come first
            known = math.isqrt(output.shape[1] - self.prefix)
            side = known if known**2 + self.prefix == output.shape[1] else math.isqrt(output.shape[1])
            cells = output[:, -(side**2) :].unflatten(1, (side, side))
        else:
            cells = output if self.channels_last else output.permute(0, 2, 3, 1)
        # A transformer's last block ends in a norm; without one, a few huge tokens would swamp every window.
        is_raw = layer < self.last and (output.ndim == 3 or self.channels_last)
        return nn.functional.layer_norm(cells, cells.shape[-1:]) if is_raw else cells

    def embed_windows(self, windows: Tensor) -> Tensor:
        """Each window passes through the head as a map of its own, and stands in for any class token too."""
        if not self._head_takes_windows:
            return windows.mean((1, 2))
        if self.tokens:
            return self._embed(windows[:, 0].expand(-1, self.prefix + 1, -1))
        return self._embed(windows if self.channels_last else windows.permute(0, 3, 1, 2))

    def classify(self, descriptors: Tensor) -> Tensor:
        rows = descriptors.flatten(0, -2)
        with onednn.linear_layers(rows):
            logits = [
                head(rows[..., None, None]).flatten(1) if isinstance(head, nn.Conv2d) else head(rows)
                for head in (self._classifiers() if self.classes else ())
            ]
        found = rows[:, :0] if not logits else logits[0] if len(logits) == 1 else torch.stack(logits).mean(0)
        return found.unflatten(0, descriptors.shape[:-1])

    def weights_after(self, layer: int) -> list[nn.Parameter]:
        if layer < 0:
            excluded = set(self.classifier_weights())
            return [weight for weight in self.model.parameters() if weight not in excluded]
        later = self._blocks[max(0, len(self._blocks) - (self.last - layer)) :]
        return [weight for block in later for module in block for weight in module.parameters()]

    def classifier_weights(self) -> list[nn.Parameter]:
        return [weight for head in self._classifiers() for weight in head.parameters()]

    def replace_classifier(self, classes: list[str]) -> None:
        self.model.reset_classifier(len(classes))
        self.model.to(self.mean.device)
        self.classes = len(classes) if self.window_width == self.width else 0
        options = {**self.origin.options, "num_classes": len(classes)}
        self.origin = replace(self.origin, options=options, classes=list(classes))

    def _find_layers(self, x: Tensor) -> None:
        model, kind = self.model, self.origin.layers
        calls, final = calls_of(model, model.forward_features, x, chained=True)
        if kind in ("unknown", "format 1") and calls and calls[-1].output is final and all(c.alone for c in calls):
            kind = "children" if kind == "format 1" or reproduces([call.module for call in calls], x, final) else kind
        if kind == "format 1":
            kind = "blocks" if isinstance(model, VisionTransformer) else "one"
        if kind == "unknown" and not hasattr(model, "forward_intermediates"):
            kind = "one"
        self._blocks, self._last_is_final = blocks_of(calls), True
        self._count = len(self._blocks) if kind == "children" else 1
        if kind not in ("children", "one"):
            asks = self.prefix and "return_prefix_tokens" in inspect.signature(model.forward_intermediates).parameters
            self._options = {"return_prefix_tokens": True} if asks else {}
            calls, (final, maps) = calls_of(model, lambda x: model.forward_intermediates(x, **self._options), x)
            maps, blocks = [_as_tokens(found) for found in maps], [[block] for block in getattr(model, "blocks", ())]
            self._last_is_final = isinstance(final, Tensor) and (final.ndim == 4 or final.shape[1] >= maps[-1].shape[1])
            if kind == "unknown":
                tail = [*blocks[-1], model.norm] if len(blocks) == len(maps) and hasattr(model, "norm") else []
                is_plain = all(call.alone for call in calls if call.module in tail)
                kind = "blocks" if is_plain and reproduces(tail, maps[-2:][0], final) else "intermediates"
            self._blocks = [[], *blocks[:-1], [*blocks[-1], model.norm]] if kind == "blocks" else blocks_of(calls)
            self._count = len(maps) + (kind == "blocks")  # the patch embedding is a layer too
        self.origin, self.resumable = replace(self.origin, layers=kind), kind in ("children", "blocks")

    def _measure(self, image: Tensor) -> None:
        self.channels = [0] * self._count
        outputs = self.run(image, range(self._count + 1))
        maps = [self.feature_map(outputs[layer], layer) for layer in range(self._count)]
        self.channels, self.width = [found.shape[-1] for found in maps], outputs[self._count].shape[1]
        self.tokens, self.class_token = outputs[self.last].ndim == 3, bool(self.prefix) and self._last_is_final
        ratio = image.shape[-1] / maps[-1].shape[2]
        self.stride = round(ratio) if self.tokens else 2 ** round(math.log2(ratio))
        windows = self.poolable(outputs[self.last])[:, :1, :1].expand(2, self.bins, self.bins, -1)
        self._head_takes_windows = self._last_is_final
        self._head_takes_windows &= works(self.embed_windows, windows)  # one with positions takes whole maps only
        descriptors = self.embed_windows(windows)
        self.window_width, self.classes = descriptors.shape[1], 1
        self.classes = self.classify(descriptors).shape[1] if works(self.classify, descriptors) else 0
        is_fixed = getattr(self.model, "pretrained_cfg", {}).get("fixed_input_size")
        if is_fixed and "dynamic_img_size" not in self.origin.options:
            self.fixed_size = not works(self.model, image[..., self.stride :, self.stride :])

    def _through_timm(self, x: Tensor, layers: Collection[int]) -> dict[int, Tensor]:
        model, last, stem, outputs = self.model, self.last, self.origin.layers == "blocks", {}
        if self.checkpointing:
            with suppress(AssertionError, AttributeError):  # not every model has it
                model.set_grad_checkpointing(torch.is_grad_enabled())
        inner = sorted(layer for layer in layers if stem <= layer < last + (not self._last_is_final))
        if stem and 0 in layers:
            hook = model.blocks[0].register_forward_pre_hook(lambda _, args: outputs.update({0: args[0]}))
        if inner:
            early = dict.fromkeys(("stop_early", "intermediates_only"), max(layers) < last)
            found = model.forward_intermediates(x, indices=[i - stem for i in inner], **self._options, **early)
            final, maps = (None, found) if early["stop_early"] else found
            outputs.update(zip(inner, map(_as_tokens, maps)))
        else:
            final = model.forward_features(x)
        if stem and 0 in layers:
            hook.remove()
        if last in layers and self._last_is_final:
            outputs[last] = final
        return outputs | ({last + 1: self._embed(final)} if last + 1 in layers else {})

    def _step(self, x: Tensor, layer: int) -> Tensor:
        if layer > self.last:
            return self._embed(x)
        for module in self._blocks[layer]:
            x = module(x)
        return x

    def _normalised(self, images: Tensor) -> Tensor:
        return ((images - self.mean) / self.std).to(self.mean.dtype).contiguous(memory_format=torch.channels_last)

    def _embed(self, final: Any) -> Tensor:
        return self.model.forward_head(final, pre_logits=True).flatten(1)

    def _classifiers(self) -> list[nn.Module]:
        heads = self.model.get_classifier()  # a distilled model has two
        return [head for head in (heads if isinstance(heads, tuple) else [heads]) if not isinstance(head, nn.Identity)]


def _as_tokens(found: Tensor | tuple[Tensor, Tensor]) -> Tensor:
    """One of timm's intermediates, a map (B, channels, h, w) with or without its prefix tokens, as tokens."""
    cells, *prefix = found if isinstance(found, tuple | list) else [found]
    return torch.cat([*prefix, cells.flatten(2).mT], dim=1)
