"""All that follows the backbone, on generated features, with its time and peak memory.

    python -m benchmarks.scale OUT

The features come from small noisy images through one random convolution, which costs next to nothing. Each run leaves
its folder in OUT, with a report of 397 classes.
"""

import sys
import tempfile
from pathlib import Path

import torch
from lightning.pytorch import LightningDataModule
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.timing import header, machine, metrics, row, run
from patchnet import PatchNet, SceneClassifier, fit, recipes

CLASSES, SIDE = 397, 28
WHOLE = {"whole": {"encoding": "average", "region": "whole", "root": False}}
NARROW = {**WHOLE, "vsad": {"codewords": 32, "width": 64}}
RUNS = [(19_850, "default"), (20_000, "narrow"), (200_000, "narrow")]


class Generated(LightningDataModule):
    """Each class is a pattern, under much noise."""

    def __init__(self, count):
        super().__init__()
        self.count, self.patterns = count, torch.randint(96, (CLASSES, 3, 1, 1, 4, 4), dtype=torch.uint8)

    def loader(self, count):
        labels = torch.arange(count) % CLASSES
        cells = torch.randint(160, (count, 3, 7, 7, 4, 4), dtype=torch.uint8).add_(self.patterns[labels] // 5)
        return DataLoader(TensorDataset(cells.transpose(3, 4).reshape(count, 3, SIDE, SIDE), labels), 256)

    def train_dataloader(self):
        return self.loader(self.count)

    def test_dataloader(self):
        return self.loader(10 * CLASSES)


def one_run(out, count, code):
    torch.manual_seed(0)
    module = nn.Sequential(
        nn.Conv2d(3, 128, 4, 4), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(128, 1000)
    )
    default = recipes.load("default")["model"]["branches"]
    sized = {name: {**branch, "network": None, "assignments": None, "layer": 1.0} for name, branch in default.items()}
    network, grid = PatchNet(module, resolution=SIDE, patch_resolution=None), {"image_size": SIDE, "sizes": [4, 8, 16]}
    with tempfile.TemporaryDirectory() as cache:
        grid = {**grid, "positions": 7, "mirror": False}
        model = SceneClassifier(network, NARROW if code == "narrow" else sized, grid, cache={"dir": cache})
        fit(model, Generated(int(count)), out, trainer={"devices": 1}, wandb=False)


def main(out):
    print(machine())
    header("training images", "code width", "seconds", "peak GB", "accuracy", "report, MB")
    for count, code in RUNS:
        folder = Path(out) / f"{count}-{code}"
        seconds, peak, _ = run(folder, count, code, module="benchmarks.scale")
        found, report = metrics(folder), (folder / "report.html").stat().st_size / 1e6
        row(f"{count:,}", f"{found['code_width']:,}", round(seconds), peak, f"{found['accuracy']:.1%}", report)


if __name__ == "__main__":
    (one_run if len(sys.argv) > 2 else main)(*sys.argv[1:])
