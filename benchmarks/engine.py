"""What a fit costs beyond its networks.

    python -m benchmarks.engine [DATA [RECIPE]]

Without DATA, the images a second that the main process passes when the networks and codes cost next to nothing
and the images are decoded already, in a GPU's batches. With DATA, a whole fit without the cache beside a bare loop.
"""

import logging
import sys
import tempfile
import time
import warnings
from pathlib import Path

import torch
from lightning.pytorch import Callback, LightningDataModule
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.timing import header, machine, metrics, planned, row, run
from patchnet import PatchNet, SceneClassifier, fit
from patchnet.cli import keep_freed_memory
from patchnet.images import find_images, read_image
from patchnet.tasks.closed_form import ClosedForm

IMAGES, BATCH, SIDE = 8192, 128, 224


class Decoded(LightningDataModule):
    def __init__(self):
        super().__init__()
        images = torch.randint(256, (IMAGES, 3, SIDE, SIDE), dtype=torch.uint8)
        self.images = TensorDataset(images, torch.arange(IMAGES) % 10)

    def train_dataloader(self):
        return DataLoader(self.images, BATCH, shuffle=True)


class Epochs(Callback):
    def on_train_epoch_start(self, *_):
        self.start = time.perf_counter()

    def on_train_epoch_end(self, *_):
        self.seconds = time.perf_counter() - self.start


def stub(folder, max_gb):
    """It reads an 8 x 8 corner of each image. What a GPU would do with the other pixels is not the host's work."""
    network = PatchNet(nn.Sequential(nn.Conv2d(3, 16, 1)), resolution=8, patch_resolution=None)
    branches = {"mean": {"encoding": "average", "width": None}}
    grid = {"image_size": 8, "sizes": [8], "positions": 1, "mirror": False}
    return SceneClassifier(network, branches, grid, cache={"dir": folder, "max_gb": max_gb})


def main_process():
    import patchnet.nn.encoder

    real, data = patchnet.nn.encoder.square, Decoded()
    patchnet.nn.encoder.square = lambda images, side: real(images[..., :side, :side], side)
    header("images/s in the main process", "closed form", "end to end")
    with tempfile.TemporaryDirectory() as folder:
        for title, max_gb in (("cache off", 0), ("cache being written", 1), ("cache being read", 1)):
            model = stub(folder, max_gb)
            planned_data, runtime = planned(model, data)
            closed, start = ClosedForm(model.model.encoder, planned_data, model.cache, runtime), time.perf_counter()
            closed.encode(closed.rows, 0)
            seconds, epochs = time.perf_counter() - start, Epochs()
            if "written" not in title:
                options = {"devices": 1, "max_epochs": 1, "callbacks": [epochs]}
                fit(model, data, Path(folder) / title, trainer=options, wandb=False)
            row(title, round(IMAGES / seconds), round(IMAGES / epochs.seconds) if "written" not in title else "")
    patchnet.nn.encoder.square = real


@torch.no_grad()
def bare_loop(root, recipe):
    """Decoding and the networks, with nothing kept."""
    from patchnet.pipeline.trainers import Trainers

    start, paths = time.perf_counter(), list(find_images(Path(root)))
    encoder, runtime = SceneClassifier.from_recipe(recipe).model.encoder, Trainers({"devices": 1}).runtime
    encoder.to(runtime.device)
    for first in range(0, len(paths), size := runtime.batch_size()):
        images = torch.stack([read_image(path, encoder.image_size) for path in paths[first : first + size]])
        with runtime.autocast():
            encoder.compute(images.to(runtime.device), encoder.frozen_features({}))
    runtime.synchronise()
    return len(paths), time.perf_counter() - start


def whole_fit(root, recipe="fast"):
    with tempfile.TemporaryDirectory() as folder:
        flags = ["--data.root", root, "--model.cache.max_gb", 0, "--out", f"{folder}/run"]
        seconds, peak, _ = run("fit", "--config", recipe, *flags)
        found, disk = metrics(f"{folder}/run"), sum(path.stat().st_size for path in Path(folder).rglob("*"))
    images, bare = bare_loop(root, recipe)
    head = found["seconds"]["head"]
    header(
        f"`{recipe}`", "images", "fit, s", "bare loop, s", "head, s", "ratio", "peak GB", "run folder, MB", "accuracy"
    )
    row(
        "",
        images,
        round(seconds),
        round(bare),
        round(head),
        seconds / (bare + head),
        peak,
        disk / 1e6,
        found["accuracy"],
    )


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
    keep_freed_memory()
    print(machine())
    whole_fit(*sys.argv[1:]) if sys.argv[1:] else main_process()
