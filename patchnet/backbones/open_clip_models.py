"""SigLIP and CLIP models from open_clip: the image tower as a timm model, and texts as vectors."""

import re
import warnings
from contextlib import nullcontext, suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor
from torch.nn.functional import normalize

from patchnet.backbones.base import Origin
from patchnet.backbones.hub import announce_download, hub_file
from patchnet.backbones.image_text import ImageTextBackbone
from patchnet.backbones.timm_models import WithoutRandomFill, create, is_builtin
from patchnet.backbones.tracing import same, trial_image, trying
from patchnet.cache import DiskCache, digest
from patchnet.errors import PatchNetError, first_line
from patchnet.ops import onednn
from patchnet.progress import progress
from patchnet.settings import Cache

CONFIG = "open_clip_config.json"


def is_image_text(name: str) -> bool:
    """Whether it is an open_clip name, such as ViT-B-16-SigLIP2.webli, or a published model of that library."""
    if name.startswith(("hf-hub:", "local-dir:")):
        with suppress(Exception):  # the hub client has errors of its own
            return not is_builtin(name.rpartition("timm/")[2]) and hub_file(name, CONFIG).is_file()
        return False
    if is_builtin(name):
        return False
    import open_clip

    return name.split(".")[0] in open_clip.list_models()


def from_open_clip(name: str, pretrained: bool, weights: str | None, resolution: int) -> ImageTextBackbone:
    """The image tower, still without words. Without any weights it is random, and so are its texts' vectors."""
    weights = weights and str(Path(weights).expanduser().resolve())
    clip, config = _loaded(name, weights, pretrained or bool(weights))
    vision, visual, width = config["vision_cfg"], clip.visual, config["embed_dim"]
    if hasattr(visual, "trunk"):
        architecture, state = vision["timm_model_name"], visual.trunk.state_dict()
        arguments = {**(vision.get("timm_model_kwargs") or {}), "num_classes": visual.trunk.num_classes}
        arguments |= {"global_pool": vision["timm_pool"]} if vision.get("timm_pool") else {}
        pool = "attention" if vision.get("timm_pool") == "map" and "siglip" in architecture else ""
        if projection := getattr(visual.head, "proj", None):
            key, bias = (
                visual.trunk.pretrained_cfg["classifier"],
                torch.zeros(width) if projection.bias is None else projection.bias,
            )
            state |= {f"{key}.weight": projection.weight, f"{key}.bias": bias}
            arguments["num_classes"] = width
    elif hasattr(visual, "class_embedding"):
        architecture, pool = "vit_base_patch16_clip_224", "class token"
        arguments = {"patch_size": vision["patch_size"], "embed_dim": vision["width"], "depth": vision["layers"]}
        arguments |= {
            "num_heads": vision["width"] // vision.get("head_width", 64),
            "mlp_ratio": vision.get("mlp_ratio", 4),
        }
        arguments |= {"act_layer": "quick_gelu" if config.get("quick_gelu") else "gelu", "num_classes": width}
        state = {f"visual.{key}": value for key, value in visual.state_dict().items()}
    else:
        raise PatchNetError(f"{name} has an image tower that is neither a ViT nor one of timm's; choose another.")
    overlay = {"state_dict": state, "num_classes": arguments["num_classes"], "custom_load": False}
    try:
        with WithoutRandomFill():
            model, options, resolution = create(architecture, overlay, arguments, resolution)
    except (RuntimeError, KeyError) as error:
        raise PatchNetError(f"timm cannot build the image tower of {name}: {first_line(error)}") from error
    text = {"name": name, "weights": weights, "pool": pool, "scale": float(clip.logit_scale.detach().exp())}
    text["digest"] = (
        digest(*(weight[:4] for weight in clip.parameters() if weight.ndim)) if pretrained or weights else ""
    )
    mean, std = (list(visual.preprocess_cfg[key]) for key in ("mean", "std"))
    backbone = ImageTextBackbone(model, Origin(architecture, options, mean, std, [], resolution, text=text))
    if resolution == np.ravel(visual.preprocess_cfg["size"])[0]:
        with trying(backbone):
            image = trial_image(backbone, resolution)
            found = backbone.run(image, [backbone.last + 1])[backbone.last + 1]
            if not same(found, clip.encode_image((image - backbone.mean) / backbone.std, normalize=True)):
                raise PatchNetError(
                    f"The image tower of {name} is of a kind that timm does not reproduce; choose another."
                )
    return backbone


def embed_texts(backbone: ImageTextBackbone, texts: list[str], settings: Cache) -> Tensor:
    """Unit vectors (len(texts), width). The text tower is loaded only for those that the cache lacks."""
    source, keys = (
        backbone.origin.text,
        [xxhash.xxh3_64_intdigest(text.encode(errors="replace")) >> 1 for text in texts],
    )
    if not source["digest"]:
        return normalize(
            torch.stack([torch.randn(backbone.width, generator=torch.Generator().manual_seed(k)) for k in keys])
        )
    cache, folder = DiskCache(settings), digest("texts", source["digest"])
    found: list[Any] = [cache.has(folder, key) and cache.read(folder, key) for key in keys]
    if missing := [place for place, content in enumerate(found) if not content]:
        clip, config = _loaded(source["name"], source["weights"], True)
        tokens = _tokens(source["name"], config["text_cfg"], [texts[place] for place in missing])
        with torch.no_grad(), torch.autocast("cpu", enabled=False), onednn.linear_layers(tokens):
            batches = progress(tokens.split(16), "words", unit="batch")
            vectors = torch.cat([clip.encode_text(batch, normalize=True) for batch in batches])
        for place, vector in zip(missing, vectors.numpy()):
            found[place] = vector.tobytes()
            cache.write(folder, keys[place], found[place])
    return torch.from_numpy(np.stack([np.frombuffer(content, np.float32) for content in found]))


def release_text_tower() -> None:
    _loaded.cache_clear()


@lru_cache(1)
def _loaded(name: str, weights: str | None, pretrained: bool) -> tuple[Any, dict[str, Any]]:
    """Both towers, and their settings."""
    import open_clip

    architecture, _, tag = (name, "", "") if ":" in name else name.partition(".")
    try:
        if pretrained and not weights:
            tag = tag or next(iter(open_clip.list_pretrained_tags_by_model(architecture)), "")
            announce_download(_repository(architecture, tag), "open_clip_model.safetensors")
        config = open_clip.get_model_config(architecture)
        # OpenAI's weights, among others, were trained with another activation than their architecture's name says.
        quick = bool(tag) and open_clip.get_pretrained_cfg(architecture, tag).get("quick_gelu", False)
        with WithoutRandomFill() if pretrained else nullcontext(), warnings.catch_warnings(action="ignore"):
            options = {"load_weights": pretrained, "require_pretrained": pretrained, "force_quick_gelu": quick}
            clip = open_clip.create_model(architecture, weights or (tag if pretrained else None) or None, **options)
    except Exception as error:  # the hub client has errors of its own
        remedy = "Check the name and the network, or give a folder as local-dir:PATH."
        raise PatchNetError(f"Cannot get the weights of {name} ({first_line(error)[:120]}). {remedy}") from error
    return clip.eval(), {**config, "quick_gelu": quick or config.get("quick_gelu")}


def _repository(architecture: str, tag: str) -> str:
    import open_clip

    return (
        architecture
        if ":" in architecture
        else f"hf-hub:{open_clip.get_pretrained_cfg(architecture, tag)['hf_hub'].rstrip('/')}"
    )


def _tokens(name: str, config: dict[str, Any], texts: list[str]) -> Tensor:
    """open_clip reads a published tokenizer through transformers; its tokenizer.json needs only `tokenizers`."""
    import open_clip
    from tokenizers import Tokenizer

    if not (published := config.get("hf_tokenizer_name")):
        return open_clip.get_tokenizer(name if ":" in name else name.split(".")[0])(texts)
    try:
        tokenizer = Tokenizer.from_file(
            str(hub_file(name if name.startswith("local-dir:") else f"hf-hub:{published}", "tokenizer.json"))
        )
    except Exception as error:
        raise PatchNetError(f"Cannot get the tokenizer.json of {name}: {first_line(error)}") from error
    # SigLIP 1 was trained with its end token as padding, and the others with their padding token.
    padding = "</s>" if re.search("SigLIP(?!2)", published) else "<pad>"
    tokenizer.enable_padding(pad_id=tokenizer.token_to_id(padding) or 0, length=config.get("context_length", 77))
    tokenizer.enable_truncation(config.get("context_length", 77))
    clean = open_clip.tokenizer.get_clean_fn(config.get("tokenizer_kwargs", {}).get("clean", "whitespace"))
    return torch.tensor([found.ids for found in tokenizer.encode_batch([clean(text) for text in texts])])
