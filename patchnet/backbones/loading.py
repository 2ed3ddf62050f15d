"""Where a backbone comes from: a name, a module, a `pretrain` checkpoint, or a saved description."""

from pathlib import Path
from typing import Any

import timm
import timm.data
import torch
from torch import nn

from patchnet import checkpoint
from patchnet.backbones.base import Backbone, Origin
from patchnet.backbones.image_text import ImageTextBackbone
from patchnet.backbones.open_clip_models import from_open_clip, is_image_text
from patchnet.backbones.own_module import with_timm_methods
from patchnet.backbones.timm_models import WithoutRandomFill, from_timm, is_builtin
from patchnet.backbones.timm_style import TimmBackbone
from patchnet.errors import PatchNetError
from patchnet.images.twins import Seen

# A checkpoint must not make timm read or fetch anything.
FORBIDDEN = ("pretrained", "checkpoint_path", "cache_dir")


def load_backbone(source: str | nn.Module, pretrained: bool, weights: str | None, resolution: int) -> Backbone:
    if isinstance(source, Backbone):
        return source
    if isinstance(source, nn.Module):
        config = getattr(source, "pretrained_cfg", {})
        mean, std = (
            config.get("mean", timm.data.IMAGENET_DEFAULT_MEAN),
            config.get("std", timm.data.IMAGENET_DEFAULT_STD),
        )
        origin = Origin(None, {}, list(mean), list(std), [], resolution)
        return TimmBackbone(with_timm_methods(source, resolution), origin)
    if not is_builtin(source) and (Path(source).expanduser().exists() or source.endswith(".ckpt")):
        return restored_backbone(checkpoint.load(source, "patch"), None)
    return (from_open_clip if is_image_text(source) else from_timm)(source, pretrained, weights, resolution)


def restored_backbone(content: dict[str, Any], module: nn.Module | None) -> Backbone:
    """The network in a checkpoint of a PatchClassifier."""
    backbone = rebuild_backbone(content["patchnet"]["origin"], module)
    state = {key: value for key, value in content["state_dict"].items() if key.startswith("backbone.")}
    checkpoint.restore(nn.ModuleDict({"backbone": backbone}), state)
    backbone.seen = Seen(**content["patchnet"]["seen"])
    return backbone


def rebuild_backbone(described: dict[str, Any], module: Any) -> Backbone:
    """The backbone of this origin, with arbitrary weights. It downloads and imports nothing."""
    origin = Origin(**described)
    if origin.architecture is None:
        if module is None:
            raise PatchNetError("This checkpoint was made with a module of your own; pass it again as `modules`.")
        module = module.model if isinstance(module, Backbone) else with_timm_methods(module, origin.resolution)
        if origin.options:
            module.reset_classifier(origin.options["num_classes"])
        return TimmBackbone(module, origin)
    if not is_builtin(origin.architecture) or any(key.startswith(FORBIDDEN) for key in origin.options):
        raise PatchNetError(f"The checkpoint's backbone {origin.architecture!r} is unknown to timm; upgrade timm.")
    with torch.random.fork_rng(devices=[]):
        with WithoutRandomFill():
            model = timm.create_model(origin.architecture, pretrained=False, **origin.options)
        return (ImageTextBackbone if origin.text else TimmBackbone)(model, origin)
