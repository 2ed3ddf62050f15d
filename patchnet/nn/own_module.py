"""A user's own module, given the three methods by which timm separates features from head."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor, nn

from patchnet.errors import PatchNetError, first_line


class Call(NamedTuple):
    module: nn.Module
    input: object
    output: object


@contextmanager
def recorded_calls(model: nn.Module) -> Iterator[list[Call]]:
    """The calls of `model`'s children, in order, with each container opened once. Modes are left as they were."""
    calls: list[Call] = []
    containers = (nn.Sequential, nn.ModuleList)
    parts = {part for child in model.children() for part in (child if isinstance(child, containers) else [child])}
    hooks = [
        part.register_forward_hook(lambda module, args, out: calls.append(Call(module, args[0] if args else None, out)))
        for part in parts
    ]
    modes = {module: module.training for module in model.modules()}
    try:
        model.eval()
        with torch.no_grad():
            yield calls
    finally:
        for hook in hooks:
            hook.remove()
        for module, mode in modes.items():
            module.training = mode


def trial_image(model: nn.Module, resolution: int) -> Tensor:
    like = next(model.parameters(), torch.zeros(()))
    return torch.rand(1, 3, resolution, resolution, generator=torch.Generator().manual_seed(0)).to(like)


def with_timm_methods(module: nn.Module, resolution: int) -> nn.Module:
    if all(hasattr(module, method) for method in ("forward_features", "forward_head", "get_classifier")):
        return module
    image = trial_image(module, resolution)
    with recorded_calls(module) as calls:
        try:
            output = module(image)
        except RuntimeError as error:
            raise PatchNetError(f"The module fails on a {resolution}-pixel image: {first_line(error)}") from error
        steps = [call.module for call in calls]
        maps = [isinstance(c.output, Tensor) and c.output.ndim == 4 and c.output.shape[-1] > 1 for c in calls]
        split = max((index + 1 for index, is_map in enumerate(maps) if is_map), default=0)
        if isinstance(output, Tensor):
            model = Chain(steps[:split], steps[split:])
            if split and _reproduces(model, image, output):
                return model
            if output.ndim == 4:
                return Chain([module], [])
    raise PatchNetError(
        "A backbone must give a feature map (B, D, h, w), run its children in a chain that pools such a map,"
        " or have timm's forward_features, forward_head and get_classifier."
    )


class Chain(nn.Module):
    """Steps up to a feature map, then a head that pools it. A last linear layer is the classifier."""

    def __init__(self, features: list[nn.Module], head: list[nn.Module]) -> None:
        super().__init__()
        has_classifier = bool(head) and isinstance(head[-1], nn.Linear)
        self.features = nn.Sequential(*features)
        self.head = nn.ModuleList(head[:-1] if has_classifier else head)
        self.classifier = head[-1] if has_classifier else nn.Identity()
        self.width = 0

    def forward_features(self, images: Tensor) -> Tensor:
        return self.features(images)

    def forward_head(self, x: Tensor, pre_logits: bool = False) -> Tensor:
        for step in self.head:
            first = next((layer for layer in step.modules() if isinstance(layer, nn.Linear | nn.Conv2d)), None)
            pools = any("Pool" in type(layer).__name__ for layer in step.modules())
            x = step(_pooled(x) if isinstance(first, nn.Linear) and not pools else x)
        x = _pooled(x)
        self.width = x.shape[1]
        return x if pre_logits else self.classifier(x)

    def get_classifier(self) -> nn.Module:
        return self.classifier

    def reset_classifier(self, num_classes: int) -> None:
        self.classifier = nn.Linear(self.width, num_classes)


def _pooled(x: Tensor) -> Tensor:
    return x.mean((2, 3)) if x.ndim == 4 else x


def _reproduces(model: Chain, image: Tensor, output: Tensor) -> bool:
    try:
        features = model.forward_features(image)
        found = features if output.ndim == 4 and not model.head else model.forward_head(features)
    except (RuntimeError, TypeError):
        return False
    return found.shape == output.shape and torch.allclose(found, output, atol=1e-5)
