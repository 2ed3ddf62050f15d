"""A user's own module, given the three methods by which timm separates features from head."""

from torch import Tensor, nn

from patchnet.backbones.tracing import calls_of, same, trial_image, trying, works
from patchnet.errors import PatchNetError, first_line


def with_timm_methods(module: nn.Module, resolution: int) -> nn.Module:
    if all(hasattr(module, method) for method in ("forward_features", "forward_head", "get_classifier")):
        return module
    image = trial_image(module, resolution)
    with trying(module):
        try:
            calls, output = calls_of(module, module, image)
        except RuntimeError as error:
            raise PatchNetError(f"The module fails on a {resolution}-pixel image: {first_line(error)}") from error
        steps = [call.module for call in calls]
        maps = [isinstance(c.output, Tensor) and c.output.ndim == 4 and c.output.shape[-1] > 1 for c in calls]
        split = max((index + 1 for index, is_map in enumerate(maps) if is_map), default=0)
        if isinstance(output, Tensor):
            model = Chain(steps[:split], steps[split:])
            head = nn.Identity() if output.ndim == 4 and not model.head else model.forward_head
            if split and works(lambda x: same(head(model.forward_features(x)), output), image):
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
