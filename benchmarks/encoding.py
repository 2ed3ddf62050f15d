"""From a file to a code: decoding, shared maps against true crops, and each recipe's rate beside the peers'.

python -m benchmarks.encoding
"""

import tempfile
from pathlib import Path

import timm
import torch
from PIL import Image

from benchmarks.cases import PAPER_GRID
from benchmarks.peers import DINOV2
from benchmarks.timing import header, machine, median, row
from datamodules.scenes import draw_scene
from patchnet import PatchNet, SceneClassifier
from patchnet.cli import keep_freed_memory
from patchnet.features.runtime import fastest_precision
from patchnet.images import read_image


def decoding():
    size = (4032, 3024)
    grain = Image.effect_noise(size, 40).convert("RGB")
    with tempfile.TemporaryDirectory() as folder:
        Image.blend(draw_scene("park", 0).image.resize(size), grain, 0.1).save(
            path := Path(folder) / "a.jpg", quality=90
        )
        ours = median(lambda: read_image(path, 224))
        full = median(lambda: Image.open(path).convert("RGB").resize((224, 224), Image.Resampling.BICUBIC))
        header("12-megapixel JPEG", "ours, ms", "full decode and resize, ms", "times faster")
        row(f"{path.stat().st_size / 1e6:.1f} MB", 1e3 * ours, 1e3 * full, full / ours)


def shared_maps():
    images, shared, cropped = torch.rand(4, 3, 256, 256), PatchNet(), PatchNet(crops=True)
    maps, crops = median(lambda: shared(images, PAPER_GRID), 3) / 4, median(lambda: cropped(images[:1], PAPER_GRID), 1)
    header("ResNet-18, 1,800 patches", "shared maps, s", "crops, s", "times faster")
    row("one image", maps, crops, crops / maps)


def rates():
    header("", "images/s", "in bfloat16")
    peers = {
        "ResNet-18": timm.create_model("resnet18"),
        "DINOv2-S": timm.create_model(DINOV2, img_size=224),
        "SigLIP 2": timm.create_model("vit_base_patch16_siglip_224"),
    }
    precisions = [False, True][: 1 + (fastest_precision(torch.device("cpu")) != "32-true")]
    for name in (*peers, "distilled", "fast", "vsad-resnet18", "default", "accurate", "vsad-paper"):
        if name in peers:
            network, side = peers[name].eval().to(memory_format=torch.channels_last), 224
        else:
            model = SceneClassifier.from_recipe(name)
            network, side = model.model.encoder, model.image_size
        images, both = torch.rand(1 if name == "vsad-paper" else 8, 3, side, side), []
        for half in precisions:
            with torch.autocast("cpu", torch.bfloat16, enabled=half):
                both.append(len(images) / median(lambda n=network, x=images: n(x), 1 if len(images) == 1 else 5))
        row(name, *both)


if __name__ == "__main__":
    keep_freed_memory()
    print(machine())
    with torch.no_grad():
        decoding()
        shared_maps()
        rates()
