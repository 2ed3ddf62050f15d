"""From a file to a code: decoding, shared maps against true crops, and each recipe's rate beside the peers'.

    python -m benchmarks.encoding [ACCURACY.json PLOT.png]

With the results of benchmarks.accuracy, it also plots their accuracy on scene15 against these rates.
"""

import json
import sys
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
    peers = {"finetune": timm.create_model("resnet18"), "probe": timm.create_model(DINOV2, img_size=224)}
    found = {}
    for name in ("finetune", "probe", "fast", "vsad-resnet18", "default", "accurate", "vsad-paper"):
        if name in peers:
            network, side = peers[name].eval().to(memory_format=torch.channels_last), 224
        else:
            model = SceneClassifier.from_recipe(name)
            network, side = model.model.encoder, model.image_size
        images, both = torch.rand(1 if name == "vsad-paper" else 8, 3, side, side), []
        for half in (False, True):
            with torch.autocast("cpu", torch.bfloat16, enabled=half):
                both.append(len(images) / median(lambda n=network, x=images: n(x), 1 if len(images) == 1 else 5))
        row(name, *both)
        found[name] = both[0]
    return found


def plot(found, accuracy, path):
    from matplotlib import pyplot, ticker

    names = {"finetune": "fine-tuned ResNet-18", "probe": "DINOv2-S probe", "attention-probe": "attention probe"}
    figure, axes = pyplot.subplots(figsize=(6.4, 3.6), layout="constrained")
    for methods, colour, line in ((["accurate", "default", "fast"], "#2563a8", ":"), (names, "#777777", "")):
        rates = [found[method.removeprefix("attention-")] for method in methods]
        accuracies = [accuracy[method] for method in methods]
        axes.plot(rates, accuracies, f"o{line}", color=colour)
        for method, point in zip(methods, zip(rates, accuracies)):
            offset, side = ((0, 8), "center") if line else ((-2, -15), "right")
            axes.annotate(names.get(method, method), point, offset, textcoords="offset points", color=colour, ha=side)
    axes.set(xscale="log", xlabel="images per second, float32", ylabel="accuracy on Scene-15, %")
    axes.xaxis.set(major_locator=ticker.LogLocator(subs=(1, 2, 5)), major_formatter=ticker.ScalarFormatter())
    axes.minorticks_off()
    axes.margins(0.14)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)


if __name__ == "__main__":
    keep_freed_memory()
    print(machine())
    with torch.no_grad():
        decoding()
        shared_maps()
        measured = rates()
    if sys.argv[1:]:
        right = json.loads(Path(sys.argv[1]).read_text())["scene15, 100"]
        plot(measured, {method: 100 * bits.count("1") / len(bits) for method, bits in right.items()}, sys.argv[2])
