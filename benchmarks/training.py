"""The training steps beside a bare PyTorch loop on ready tensors, and the loader's rate.

python -m benchmarks.training DATA
"""

import logging
import sys
import tempfile
import time
import warnings

import timm
import torch
from lightning.pytorch import Callback, LightningDataModule, Trainer
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.timing import header, machine, row, timed
from datamodules import RandomPatchDataModule
from patchnet import PatchClassifier, RandomPatches, SceneClassifier, fit, pretrain, recipes
from patchnet.words import vocabulary

logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)


class Noise(LightningDataModule):
    def __init__(self, count, side, batch_size=16):
        super().__init__()
        self.images = torch.randint(256, (count, 3, side, side), dtype=torch.uint8)
        self.labels, self.batch_size = torch.arange(count) % 2, batch_size

    def train_dataloader(self):
        return DataLoader(TensorDataset(self.images, self.labels), self.batch_size, shuffle=True)


class Clock(Callback):
    """The median time from one step's start to the next, with loading. `then` runs while training is still set up."""

    def __init__(self, then):
        self.starts, self.then = [], then

    def on_train_batch_start(self, trainer, module, batch, _):
        if module.device.type == "cuda":
            torch.cuda.synchronize()
        self.starts.append(time.perf_counter())
        self.batch = batch

    def on_train_epoch_end(self, trainer, module):
        self.ours, self.bare = (
            float(torch.tensor(self.starts, dtype=torch.float64).diff().median()),
            self.then(self.batch),
        )


def bare_step(loss, weights, count, device):
    optimiser = torch.optim.AdamW(weights, 1e-6)

    def step():
        optimiser.zero_grad()
        loss().backward()
        optimiser.step()

    return float(timed(step, count, device)[1])


def steps(device, batch_size, count, cache):
    def compare(title, module, then):
        quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
        clock = Clock(then)
        trainer = Trainer(
            accelerator=device, devices=1, max_epochs=1, callbacks=[clock], enable_model_summary=False, **quiet
        )
        trainer.fit(module, Noise(batch_size * count, 256, batch_size))
        row(title, 1 / clock.ours, 1 / clock.bare, f"{clock.bare / clock.ours:.0%}")

    def bare_patches(_):
        network = timm.create_model("resnet18", num_classes=2).to(device, memory_format=torch.channels_last)
        patches = torch.rand(4 * batch_size, 3, 128, 128, device=device).contiguous(memory_format=torch.channels_last)
        labels = torch.arange(len(patches), device=device) % 2
        return bare_step(
            lambda: torch.nn.functional.cross_entropy(network(patches), labels), network.parameters(), count, device
        )

    def bare_scenes(batch):
        weights = [weight for weight in scene.parameters() if weight.requires_grad]
        ready = scene.training_state.stream.features(batch)
        return bare_step(lambda: torch.nn.functional.cross_entropy(scene(ready), batch.labels), weights, count, device)

    header(f"steps/s, ResNet-18, {batch_size} images", "ours", "bare loop", "ours of bare")
    compare("weak supervision, 4 patches an image", PatchClassifier("resnet18", pretrained=False), bare_patches)
    scene = SceneClassifier.from_recipe(
        "fast", networks={"main": {"pretrained": False, "depth": 2}}, cache={"dir": cache}
    )
    compare("end to end, last two blocks", scene, bare_scenes)
    taught(device, batch_size, count, cache)


def taught(device, batch_size, count, folder):
    """The same crops with image labels alone, and with a teacher's targets for every box."""
    teacher = SceneClassifier.from_recipe("fast", networks={"main": {"pretrained": False}}, cache={"max_gb": 0})
    data, options = Noise(batch_size * count, 256, batch_size), {"accelerator": device, "devices": 1}
    teacher.backbones[0].replace_classifier(vocabulary(None))  # as many words as `default` has
    teacher.model.reassemble()
    fit(teacher, data, f"{folder}/teacher", trainer=options, wandb=False)
    seconds, patches = [], recipes.load("pretrain-taught")["model"]["patches"]
    for one in (None, teacher):
        network, clock = PatchClassifier("resnet18", False, patches=patches), Clock(lambda _: None)
        trainer = {**options, "max_epochs": 1, "callbacks": [clock]}
        pretrain(network, data, f"{folder}/student-{len(seconds)}", trainer=trainer, wandb=False, teacher=one)
        seconds.append(clock.ours)
    header(f"steps/s, ResNet-18, {batch_size} crops", "with a teacher", "without", "share")
    row("pretrain-taught", 1 / seconds[1], 1 / seconds[0], f"{seconds[0] / seconds[1]:.0%}")


def loader(root):
    torch.set_num_threads(1)
    batches = RandomPatchDataModule(root, per_class=40, workers=0).train_dataloader()
    start = time.perf_counter()
    decoded = [images for images, _ in batches]
    middle = time.perf_counter()
    patches = sum(RandomPatches()(images).shape[:2].numel() for images in decoded)
    header("patches/s on one core", "decoding alone, as beside a GPU", "with cutting")
    row("", round(patches / (middle - start)), round(patches / (time.perf_counter() - start)))


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    print(machine())
    with tempfile.TemporaryDirectory() as folder:
        steps("cpu", 16, 20, folder)
    loader(sys.argv[1])
