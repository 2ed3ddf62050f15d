"""A timm model by name, from the hub or a folder, or with a local file of weights."""

import difflib
import json
import re
from collections import Counter
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any

import timm
import timm.data
import torch
from torch import Tensor

from patchnet.backbones.base import Origin
from patchnet.backbones.hub import announce_download, hub_file
from patchnet.backbones.timm_style import TimmBackbone
from patchnet.errors import PatchNetError, first_line, some

# What frees a model from its fixed input size: ViTs take the first, Swin the second.
FLEXIBLE: tuple[dict[str, bool], ...] = ({"dynamic_img_size": True}, {"strict_img_size": False}, {})
QUOTE = '"'
IMAGE_TEXT = re.compile("clip|_pe_core|vitamin")  # timm gives these a projection into a text space as their head


class WithoutRandomFill(torch.overrides.TorchFunctionMode):
    """Skips the random initialisation, most of the time of building a model whose weights are loaded next."""

    FILLS = frozenset({"uniform_", "normal_", "trunc_normal_", "kaiming_uniform_", "kaiming_normal_", "erfinv_"})

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") not in self.FILLS:
            return func(*args, **(kwargs or {}))
        tensor = args[0] if args else kwargs["tensor"]
        tensor.detach().zero_()
        return tensor


def is_builtin(name: str) -> bool:
    return ":" not in name and timm.is_model(name)


def from_timm(name: str, pretrained: bool, weights: str | None, resolution: int) -> TimmBackbone:
    name = re.sub(r"^(hf[-_]hub:)?timm/", "", name) if is_builtin(name.rpartition("timm/")[2]) else name
    architecture, config, arguments = _described(name)
    if IMAGE_TEXT.search(name) and not _imagenet_names(config["num_classes"]) and weights is None:
        arguments["num_classes"] = 0
    overlay = None if weights is None else _local_weights(Path(weights).expanduser(), architecture, config)
    try:
        if pretrained and not overlay:
            announce_download(name if ":" in name else f"hf-hub:timm/{name}", "model.safetensors")
        model, options, resolution = create(name, overlay or pretrained, arguments, resolution, config)
    except Exception as error:  # the hub client has errors of its own
        if overlay:
            raise PatchNetError(f"The weights in {weights} do not fit {name}: {_misfits(error)}") from error
        remedy = "Check the network, or give a local file as `weights`."
        raise PatchNetError(f"Cannot get the weights of {name} ({first_line(error)[:80]}). {remedy}") from error
    names = (config.get("label_names") or _imagenet_names(model.num_classes)) if pretrained and not weights else []
    mean, std = list(model.pretrained_cfg["mean"]), list(model.pretrained_cfg["std"])
    return TimmBackbone(model, Origin(architecture, options, mean, std, [str(name) for name in names], resolution))


def create(
    name: str,
    weights: dict[str, Any] | bool,
    arguments: dict[str, Any],
    resolution: int,
    config: dict[str, Any] | None = None,
) -> tuple[Any, dict[str, Any], int]:
    """The model at any input size that it allows, the arguments that build it again, and the nearest such resolution.

    `weights` are settings to lay over its pretrained ones, or whether to load those.
    """
    config, overlay = config or _described(name)[1], weights if isinstance(weights, dict) else None
    # A ViT's positions are resampled once, here. Other fixed models' weights are tied to their native size.
    flexible: list[dict[str, Any]] = [{"img_size": resolution, **FLEXIBLE[0]}, *FLEXIBLE[1:]]
    for options in flexible if config.get("fixed_input_size") else [{}]:
        with suppress(TypeError) if options else nullcontext():
            model: Any = timm.create_model(name, bool(weights), pretrained_cfg_overlay=overlay, **arguments | options)
            break
    if config.get("fixed_input_size") and not getattr(model, "dynamic_img_size", False):
        resolution = options.get("img_size") or config["input_size"][-1]
    elif patch := getattr(getattr(model, "patch_embed", None), "patch_size", None):
        resolution = max(1, round(resolution / patch[0])) * patch[0]
    return model, {**arguments, **options, "num_classes": model.num_classes}, resolution


def _described(name: str) -> tuple[str, dict[str, Any], dict[str, Any]]:
    """The architecture's name, the pretrained settings, and the arguments that the model was published with."""
    if name.startswith(("hf-hub:", "hf_hub:", "local-dir:")):
        try:
            found = json.loads(hub_file(name, "config.json").read_bytes())
            return found["architecture"], {**found, **found.get("pretrained_cfg", {})}, found.get("model_args", {})
        except Exception as error:
            raise PatchNetError(f"Cannot read a timm config.json in {name}: {first_line(error)}") from error
    if not is_builtin(name):
        close = difflib.get_close_matches(name, timm.list_models() + timm.list_pretrained(), 1)
        hint = f"Did you mean {close[0]}?" if close else "Give a timm model's name, or a `pretrain` run's folder."
        raise PatchNetError(f"Unknown backbone {name!r}. {hint} A file of weights goes in `weights`.")
    try:
        config = timm.models.get_pretrained_cfg(name)
    except RuntimeError as error:
        known = timm.list_pretrained(name.split(".")[0] + ".*")[:3]
        raise PatchNetError(f"Unknown backbone {name!r}; that architecture's weights include {known}.") from error
    return name, {"num_classes": 1000} if config is None else config.to_dict(), {}


def _local_weights(path: Path, architecture: str, config: dict[str, Any]) -> dict[str, Any]:
    """The pretrained settings that make timm load this file, with as many classes as it has."""
    if not path.is_file():
        raise PatchNetError(f"There is no weights file at {path}.")
    try:
        state: dict[str, Tensor] = timm.models.load_state_dict(str(path))
    except Exception as error:
        raise PatchNetError(f"{path} is not a whole state dict in PyTorch's or safetensors' format.") from error
    with WithoutRandomFill():
        own = set(timm.create_model(architecture).state_dict())
    # A LightningModule, torch.compile and DDP each put their own name before every key.
    starts = Counter(key[: dot.end()] for key in state for dot in re.finditer(r"^|\.", key) if key[dot.end() :] in own)
    prefix = max(starts, key=starts.__getitem__, default="")
    state = {key.removeprefix(prefix): value for key, value in state.items() if key.startswith(prefix)}
    classifier = config.get("classifier")
    weight = state.get(f"{classifier if isinstance(classifier, str) or not classifier else classifier[0]}.weight")
    return {"state_dict": state, "num_classes": 0 if weight is None else len(weight), "custom_load": False}


def _misfits(error: Exception) -> str:
    """The keys that `load_state_dict` has named."""
    lines = [line.strip() for line in str(error).splitlines()[1:]]
    lists = [f"{line.split()[0].lower()} {some(line.split(QUOTE)[1::2], 4)}" for line in lines if QUOTE in line]
    shapes = re.findall(r"size mismatch for (\S+):", str(error))
    return "; ".join(lists + [f"other shapes in {some(shapes, 4)}"] * bool(shapes)) or first_line(error)


def _imagenet_names(classes: int) -> list[str]:
    subset = timm.data.infer_imagenet_subset({"num_classes": classes})
    if subset is None:
        return []
    info = timm.data.ImageNetInfo(subset)
    return [info.index_to_description(index).split(",")[0] for index in range(classes)]
