"""What each kind of supervision gives a small network, on few labels and many photographs without.

    python -m benchmarks.teaching DATA LABELS_A_CLASS OUT [VARIANT ...]

DATA holds train/ and test/ class folders; the training images beyond the labelled ones are the unlabelled ones. Each
variant is the `distilled` recipe less one part. OUT keeps the runs, so a stopped benchmark goes on where it was.
"""

import sys
from pathlib import Path
from unittest.mock import patch

import torch

from benchmarks.timing import header, machine, row
from datamodules import DensePatchDataModule
from patchnet import fit, recipes
from patchnet.cli import keep_freed_memory
from patchnet.tasks import student

VARIANTS = {
    "patches": ({}, student.BOXES),
    "whole-images": ({}, 0.0),
    "frozen": ({"epochs": 1, "schedule": {"depth": 0}}, student.BOXES),  # the teacher's labels reach the head alone
    "image-labels": ({"teacher": None}, 0.0),
}


def main(root, labels, out, *variants):
    keep_freed_memory()
    print(machine("cuda" if torch.cuda.is_available() else "cpu"))
    header("accuracy, %", "after stage 1", "closed form", "end to end", "minutes")
    for name in variants or VARIANTS:
        weak, boxes = VARIANTS[name]
        more = None if name == "image-labels" else Path(root) / "train"
        data = DensePatchDataModule(root, per_class=int(labels), unlabelled=more, **recipes.load("distilled")["data"])
        with patch.object(student, "BOXES", boxes):
            options = {"weak": weak, "baselines": None if name == "patches" else [], "wandb": False, "resume": True}
            found = fit("distilled", data, Path(out) / name, **options).metrics
        row(name, *(100 * stage["accuracy"] for stage in found["stages"].values()), found["seconds"]["total"] / 60)
        for rival, figures in found["baselines"].items() if name == "patches" else ():
            row(rival, "", 100 * figures["accuracy"], "", "")


if __name__ == "__main__":
    main(*sys.argv[1:])
