"""Pictures of no class, and wrong labels.

    python -m benchmarks.real_collections strangers MINIPLACES [RECIPE ...]
    python -m benchmarks.real_collections labels DATA [RECIPE ...]

Both folders hold train/ and test/ class folders.
"""

import csv
import random
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageDraw

from benchmarks.timing import header, row
from datamodules import DensePatchDataModule
from patchnet import fit
from patchnet.cli import keep_freed_memory
from patchnet.pipeline.trainers import Trainers

ROOMS = ("bathroom", "bedroom", "dining_room", "kitchen", "living_room")


def table(path, rows):
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([("path", "label", "split"), *rows])
    return DensePatchDataModule(path)


def listed(root):
    return [(path.resolve(), path.parent.name, path.parts[-3]) for path in sorted(Path(root).glob("*/*/*"))]


def junk():
    """Blanks, noise, and pages of text."""
    dice, pictures = np.random.default_rng(0), []
    for colour in ("black", "white", "grey", "red", "navy", "beige"):
        pictures.append(Image.new("RGB", (256, 256), colour))
    for side in (16, 64, 128, 256):
        pictures += [Image.fromarray(dice.integers(0, 256, (side, side, *more), np.uint8)) for more in ((), (3,))]
    for size in (10, 14, 20, 32):
        words = __doc__.split() * 20
        page = Image.new("RGB", (480, 640), "white")
        ImageDraw.Draw(page).text(
            (20, 20), "\n".join(" ".join(dice.choice(words, 12)) for _ in range(60)), "black", font_size=size
        )
        pictures.append(page)
    return pictures


def strangers(folder, root, recipe):
    rows = listed(root)
    unrelated = random.Random(0).sample(sorted({label for _, label, _ in rows}), len(ROOMS))
    for name, classes in {"rooms": ROOMS, "unrelated": unrelated}.items():
        data = table(folder / f"{name}.csv", [r for r in rows if r[1] in classes])
        model, tests = fit(recipe, data, folder / name, wandb=False).model, [r for r in rows if r[2] == "test"]
        sets = [[path for path, label, _ in tests if (label in classes) == known] for known in (True, False)]
        with (runtime := Trainers({"devices": 1}).runtime).autocast():
            found = [model.to(runtime.device).predict(x, threshold=0.5) for x in (*sets, junk())]
        row(f"{recipe}, {name}", *(f"{np.mean([one.label == 'unsure' for one in x]):.0%}" for x in found))


def labels(folder, root, recipe):
    rows, found = listed(root), []
    clean = fit(recipe, table(folder / "clean.csv", rows), folder / "clean", wandb=False).metrics["accuracy"]
    train, classes = [row for row in rows if row[2] == "train"], sorted({label for _, label, _ in rows})
    for seed in range(3):
        dice = random.Random(seed)
        wrong = {
            path: dice.choice([c for c in classes if c != label])
            for path, label, _ in dice.sample(train, len(train) // 20)
        }
        changed = [(path, wrong.get(path, label), split) for path, label, split in rows]
        run = fit(recipe, table(folder / f"{seed}.csv", changed), folder / str(seed), wandb=False)
        with (run.folder / "suspects.csv").open(encoding="utf-8-sig") as file:
            first = [Path(line["path"]) for line in csv.DictReader(file) if line["split"] != "test"][: len(train) // 10]
        found.append((len(set(first) & set(wrong)) / len(wrong), run.metrics["accuracy"]))
    caught, accuracy = np.mean(found, 0)
    row(recipe, f"{caught:.0%}", f"{clean:.2%}", f"{accuracy:.2%}")


def main(kind, root, *recipes):
    keep_freed_memory()
    torch.manual_seed(0)
    if kind == "strangers":
        header("unsure at 0.5", "the five classes", "other classes", "blanks, noise and text")
    else:
        header("5% wrong labels, three draws", "among the first 10%", "accuracy before", "after")
    for recipe in recipes or ("default", "fast"):
        with tempfile.TemporaryDirectory() as folder:
            {"strangers": strangers, "labels": labels}[kind](Path(folder), root, recipe)


if __name__ == "__main__":
    main(*sys.argv[1:])
