"""Where a backbone comes from: a timm name, a weights file, a `pretrain` checkpoint, or a saved description."""

import difflib
from dataclasses import asdict
from pathlib import Path
from typing import Any

import timm
import torch
from torch import Tensor, nn

from patchnet import checkpoint
from patchnet.errors import PatchNetError, first_line
from patchnet.nn.backbone import Backbone, Origin
from patchnet.nn.own_module import with_timm_methods

IMAGENET_MEAN, IMAGENET_STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
# What frees a model from its fixed input size: ViTs take the first, Swin the second.
FLEXIBLE: tuple[dict[str, bool], ...] = ({"dynamic_img_size": True}, {"strict_img_size": False}, {})


def load_backbone(source: str | Path | nn.Module, pretrained: bool, weights: str | None, resolution: int) -> Backbone:
    if isinstance(source, Backbone):
        return source
    if isinstance(source, nn.Module):
        config = getattr(source, "pretrained_cfg", {})
        mean, std = list(config.get("mean", IMAGENET_MEAN)), list(config.get("std", IMAGENET_STD))
        return Backbone(with_timm_methods(source, resolution), Origin(None, {}, mean, std, [], resolution))
    name = str(source)
    if not timm.is_model(name) and (Path(name).expanduser().exists() or name.endswith(".ckpt")):
        content = checkpoint.load(name, "patch")
        backbone = rebuild_backbone(content["patchnet"]["origin"], None)
        checkpoint.restore(nn.ModuleDict({"backbone": backbone}), content["state_dict"])
        backbone.seen = content["patchnet"]["seen"]
        return backbone
    return _from_timm(name, pretrained, weights, resolution)


def rebuild_backbone(described: dict[str, Any], module: nn.Module | None) -> Backbone:
    """The backbone that `describe` described, with arbitrary weights. It downloads and imports nothing."""
    origin = Origin(**described)
    if origin.architecture is None:
        if module is None:
            raise PatchNetError("This checkpoint was made with a module of your own; pass it again as `modules`.")
        module = module.model if isinstance(module, Backbone) else with_timm_methods(module, origin.resolution)
        if origin.options:
            module.reset_classifier(origin.options["num_classes"])  # type: ignore[operator]
        return Backbone(module, origin)
    allowed = {"num_classes", "img_size", *(key for options in FLEXIBLE for key in options)}
    if not _is_builtin(origin.architecture) or not allowed.issuperset(origin.options):
        raise PatchNetError(f"The checkpoint's backbone {origin.architecture!r} is unknown to timm; upgrade timm.")
    with torch.random.fork_rng(devices=[]), _WithoutRandomFill():
        return Backbone(timm.create_model(origin.architecture, pretrained=False, **origin.options), origin)


def describe(backbone: Backbone) -> dict[str, Any]:
    return asdict(backbone.origin)


class _WithoutRandomFill(torch.overrides.TorchFunctionMode):
    """Skips the random initialisation, most of the time of building a model whose weights are loaded next."""

    FILLS = frozenset({"uniform_", "normal_", "trunc_normal_", "kaiming_uniform_", "kaiming_normal_", "erfinv_"})

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") in self.FILLS:
            tensor = args[0] if args else kwargs["tensor"]
            tensor.detach().zero_()
            return tensor
        return func(*args, **(kwargs or {}))


def _is_builtin(name: str) -> bool:
    return ":" not in name and timm.is_model(name)


def _from_timm(name: str, pretrained: bool, weights: str | None, resolution: int) -> Backbone:
    name = name.removeprefix("hf-hub:").removeprefix("hf_hub:").removeprefix("timm/")
    if not _is_builtin(name):
        close = difflib.get_close_matches(name, timm.list_models() + timm.list_pretrained(), 1)
        hint = f"Did you mean {close[0]}?" if close else "Give a timm model's name, or a `pretrain` run's folder."
        raise PatchNetError(f"Unknown backbone {name!r}. {hint} A file of weights goes in `weights`.")
    try:
        config = timm.models.get_pretrained_cfg(name)
    except RuntimeError as error:
        known = timm.list_pretrained(name.split(".")[0] + ".*")[:3]
        raise PatchNetError(f"Unknown backbone {name!r}; that architecture's weights include {known}.") from error
    overlay = None if weights is None else _local_weights(Path(weights).expanduser(), config)
    choices: list[dict[str, Any]] = [{}]
    if config is not None and config.fixed_input_size:
        # A window model's weights are tied to its native size; a ViT's positions are resampled once, here.
        size = {} if "swin" in name else {"img_size": resolution}
        choices = [*({**size, **options} for options in FLEXIBLE), {}]
    for options in choices:
        try:
            model = timm.create_model(name, pretrained or bool(overlay), pretrained_cfg_overlay=overlay, **options)
            break
        except Exception as error:  # the hub client has errors of its own
            if isinstance(error, TypeError) and options:
                continue
            if overlay:
                raise PatchNetError(f"The weights in {weights} do not fit {name}: {first_line(error)}") from error
            remedy = "Check the network, or give a local file as `weights`."
            raise PatchNetError(f"Cannot get the weights of {name} ({first_line(error)[:80]}). {remedy}") from error
    found: Any = model
    mean, std = list(found.pretrained_cfg["mean"]), list(found.pretrained_cfg["std"])
    names = _imagenet_names(found.num_classes) if pretrained and weights is None else []
    return Backbone(model, Origin(name, {**options, "num_classes": found.num_classes}, mean, std, names, resolution))


def _local_weights(path: Path, config: Any) -> dict[str, Any]:
    """The pretrained settings that make timm load this file, with as many classes as it has."""
    if not path.is_file():
        raise PatchNetError(f"There is no weights file at {path}.")
    try:
        state: dict[str, Tensor] = timm.models.load_state_dict(str(path))
    except Exception as error:
        raise PatchNetError(f"{path} is not a whole state dict in PyTorch's or safetensors' format.") from error
    classifier = getattr(config, "classifier", None)
    weight = state.get(f"{classifier if isinstance(classifier, str) or not classifier else classifier[0]}.weight")
    return {"state_dict": state, "num_classes": 0 if weight is None else len(weight), "custom_load": False}


def _imagenet_names(classes: int) -> list[str]:
    from timm.data import ImageNetInfo, infer_imagenet_subset

    subset = infer_imagenet_subset({"num_classes": classes})
    if subset is None:
        return []
    info = ImageNetInfo(subset)
    return [info.index_to_description(index).split(",")[0] for index in range(classes)]
