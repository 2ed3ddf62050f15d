"""`patchnet fit` beside its peers at 5, 20 and 100 images a class, with paired intervals.

    python -m benchmarks.accuracy DATA RESULTS.json [--sets ...] [--sizes ...] [--methods ...] [--precision bf16-mixed]

DATA holds each set's train/ and test/ class folders. RESULTS.json keeps every prediction, so a stopped benchmark goes
on where it was. All methods get the same images, and whatever they tune, they tune on the training images.
"""

import argparse
import json
import logging
import tempfile
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from benchmarks import peers
from benchmarks.timing import header, row
from datamodules import DensePatchDataModule
from patchnet import SceneClassifier, recipes
from patchnet.cli import keep_freed_memory
from patchnet.pipeline.trainers import Trainers
from patchnet.tasks.features import Split
from patchnet.tasks.metrics import paired_difference

PROBES = ["probe", "attention-probe", "probe-same-views"]
METHODS = [*PROBES, "finetune", "fast", "no-aggregation", "default", "accurate"]


def model_for(method):
    if method in recipes.names():
        return SceneClassifier.from_recipe(method)
    branches = recipes.load("default")["model"]["branches"]
    aggregating = [name for name, branch in branches.items() if branch.get("region") != "whole"]
    return SceneClassifier.from_recipe("default", branches=dict.fromkeys(aggregating))


def predictions(method, data, runtime):
    if method == "finetune":
        return finetune(data, runtime)
    model = model_for(method)
    data.image_size = model.image_size
    train, test = Split(data.train_dataloader(), "train"), Split(data.test_dataloader(), "test")
    coder = model.coder(runtime, for_training=False)
    coder.features.extract(train, test)
    if method not in PROBES:
        model.fit_closed_form(coder, train, None, data.classes)
        return coder.scores(test, model.model.head)[0].scores.argmax(1).numpy()
    # The probes read the networks' outputs from the cache, which saves a pass and changes nothing else.
    if method == "probe-same-views":
        joined = [torch.cat([torch.cat(list(codes.values()), 1) for codes in coder.batches(x)]) for x in (train, test)]
        return peers.ridge_probe(joined[0].numpy(), train.labels, joined[1].numpy())
    last = next(entry for entry in model.model.encoder.entries() if entry.network == "main")
    keep = peers.class_and_mean if method == "probe" else torch.Tensor.half
    known, unknown = (
        torch.cat([keep(x[last]).cpu() for x in coder.features.batches(s, "tokens")]) for s in (train, test)
    )
    if method == "probe":
        return peers.ridge_probe(known.numpy(), train.labels, unknown.numpy())
    return peers.attention_probe(known, train.labels, unknown)


def finetune(data, runtime):
    """At the images' own size, up to 224, for a time that grows with their number."""
    paths = [Path(path) for path in data.images("train").paths]
    with tempfile.TemporaryDirectory() as folder, Image.open(paths[0]) as first:
        for path in paths:
            (Path(folder) / "train" / path.parent.name).mkdir(parents=True, exist_ok=True)
            (Path(folder) / "train" / path.parent.name / path.name).symlink_to(path.resolve())
        (Path(folder) / "test").symlink_to(data.root.resolve() / "test")
        seconds = min(60, max(15, len(paths) / 30))
        return peers.finetune(Path(folder), seconds, min(224, max(first.size)), runtime.autocast)[0]


def tables(results):
    correct = {
        cell: {m: torch.tensor([bit == "1" for bit in bits]) for m, bits in found.items()}
        for cell, found in results.items()
    }
    methods = [method for method in METHODS if any(method in found for found in correct.values())]
    header("accuracy, %", *methods)
    for cell, found in correct.items():
        row(cell, *(f"{100 * found[m].float().mean():.1f}" if m in found else "" for m in methods))
    cuts = [[1 - (~f[m]).sum() / (~f["probe"]).sum() for f in correct.values() if m in f] for m in methods]
    row("fewer errors than the probe, mean", *(f"{np.mean(cut):.0%}" for cut in cuts))
    rivals = [method for method in methods if method != "default"]
    header("`default`'s lead in points, with its 95% interval", *rivals)
    for cell, found in correct.items():
        row(cell, *(lead(found["default"], found[m]) if {m, "default"} <= set(found) else "" for m in rivals))


def lead(ours, theirs):
    difference, (low, high) = paired_difference(ours, theirs).values()
    return f"{100 * difference:+.1f} ({100 * low:+.1f} to {100 * high:+.1f})"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("results", type=Path)
    parser.add_argument("--sets", nargs="+", default=["scene15", "miniplaces", "ucmerced"])
    parser.add_argument("--sizes", nargs="+", type=int, default=[5, 20, 100])
    parser.add_argument("--methods", nargs="*", choices=METHODS, default=METHODS)
    parser.add_argument("--precision", default="32")
    args = parser.parse_args()
    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
    keep_freed_memory()
    runtime = Trainers({"devices": 1, "precision": args.precision}).runtime
    results = json.loads(args.results.read_text()) if args.results.exists() else {}
    for name in args.sets:
        for size in args.sizes:
            data = DensePatchDataModule(args.data / name, per_class=size, val_fraction=0, check=False)
            if len(data.images("train")) < size * len(data.classes):
                continue
            found = results.setdefault(f"{name}, {size}", {})
            for method in (method for method in ["probe", *args.methods] if method not in found):
                right = predictions(method, data, runtime) == np.array(data.images("test").labels)
                found[method] = "".join(map(str, right.astype(int)))
                args.results.write_text(json.dumps(results))
    tables(results)


if __name__ == "__main__":
    main()
