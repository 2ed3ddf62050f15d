"""Tiny image-text models with random weights, as folders that open_clip reads."""

import json

import open_clip
import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, models, pre_tokenizers

TEXT = {"context_length": 32, "width": 16, "heads": 2, "layers": 1}
TOWERS = {
    "siglip": {
        "timm_model_name": "vit_base_patch16_siglip_224",
        "timm_pool": "map",
        "timm_proj": "none",
        "timm_model_kwargs": {"embed_dim": 24, "num_heads": 2, "depth": 4},
        "image_size": 224,
    },
    "clip": {"image_size": 224, "patch_size": 32, "width": 16, "head_width": 8, "layers": 3},
    "convnext": {"timm_model_name": "test_convnext", "timm_pool": "", "timm_proj": "linear", "image_size": 224},
}


def write_model(folder, kind="siglip"):
    config = {"embed_dim": 24, "vision_cfg": TOWERS[kind], "text_cfg": TEXT}
    if kind == "siglip":
        pieces = ["<pad>", "<eos>", "?", *"abcdefghijklmnopqrstuvwxyzäöü"]
        tokenizer = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, [], unk_token="?"))
        tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
        tokenizer.save(str(folder / "tokenizer.json"))
        own = {"hf_tokenizer_name": "unused", "vocab_size": len(pieces), "no_causal_mask": True, "pool_type": "last"}
        config |= {"custom_text": True, "text_cfg": TEXT | own}
    (folder / "open_clip_config.json").write_text(json.dumps({"model_cfg": config}))
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        state = open_clip.create_model(f"local-dir:{folder}", load_weights=False).state_dict()
        state = {key: x + 0.1 * torch.randn_like(x) if x.is_floating_point() else x for key, x in state.items()}
    save_file({key: x.contiguous() for key, x in state.items()}, folder / "open_clip_model.safetensors")
    return f"local-dir:{folder}"
