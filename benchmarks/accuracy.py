"""`patchnet fit` beside its peers and its controls at 2 to 100 images a class, with paired intervals.

    python -m benchmarks.accuracy DATA RESULTS.json [--sets ...] [--sizes ...] [--methods ...] [--precision bf16-mixed]

DATA holds each set's train/ and test/ class folders. RESULTS.json keeps every outcome, so a stopped benchmark goes on
where it was. All methods get the same images, and whatever they tune, they tune on the training images.
"""

import argparse
import json
import logging
from functools import cache
from pathlib import Path

import numpy as np
import torch

from benchmarks import peers
from benchmarks.timing import header, planned, row
from datamodules import DensePatchDataModule
from patchnet import SceneClassifier, recipes
from patchnet.cli import keep_freed_memory
from patchnet.inference.explanation import explain_one
from patchnet.tasks.closed_form import ClosedForm
from patchnet.tasks.metrics import paired_difference

TABLES = {  # each with the method that errors are compared with
    "siglip-probe": [
        "dinov2-probe",
        "names",
        "siglip-probe",
        "default/whole",
        "default/averages",
        "default",
        "accurate",
    ],
    "resnet18-probe": ["resnet18-probe", "fast/averages", "fast/vsad", "fast"],
}
PAIRS = [("default", rival) for rival in ("dinov2-probe", "names", "siglip-probe", "default/whole", "default/averages")]
PAIRS += [("accurate", "default"), ("fast", "fast/averages"), ("fast", "fast/vsad")]
WHOLE = {"encoding": "average", "region": "whole", "root": False}
# What a control does to each aggregating branch. It keeps the passes, the layers, the class names and the head.
CONTROLS = {
    "whole": None,
    "averages": {"encoding": "average", "width": None, "root": False},
    "vsad": {"encoding": "vsad", "codewords": 64, "width": 100, "whiten": 0},
}


@cache
def model_for(method):
    if method == "dinov2-probe":
        return SceneClassifier({"main": {"backbone": peers.DINOV2}}, {"whole": WHOLE}, {"image_size": 224})
    probes = {"siglip-probe": "default/whole", "names": "default/whole", "resnet18-probe": "fast/whole"}
    recipe, _, control = probes.get(method, method).partition("/")
    branches = recipes.load(recipe)["model"]["branches"]
    changes = {name: CONTROLS[control] for name, one in branches.items() if control and one.get("region") != "whole"}
    return SceneClassifier.from_recipe(recipe, branches=changes)


@torch.no_grad()
def outcome(method, datamodule, precision):
    """Which test images it gets right. The probes read the networks' outputs from the feature cache."""
    model = model_for(method)
    data, runtime = planned(model, datamodule, precision=precision)
    closed, plan, extra = ClosedForm(model.model.encoder, data, model.cache, runtime), data.plan, {}

    def embeddings(rows):
        found = [(at, model.model.encoder(x)["whole"]) for at, x in closed.stream.batches(rows, method)]
        return torch.cat([codes for _, codes in found]).cpu()[np.concatenate([at for at, _ in found]).argsort()]

    if method == "names":
        guesses = (embeddings(plan.scored) @ model.name_vectors(plan.classes).T).argmax(1)
    elif method.endswith("probe"):
        train = plan.training.fitted
        guesses = torch.from_numpy(peers.ridge_probe(embeddings(train), plan.labels[train], embeddings(plan.scored)))
    else:
        model.fit_closed_form(data, runtime, hold_out=False)
        (scored,) = closed.scores(plan.scored, model.model.head)
        guesses, extra = scored.scores.argmax(1), {"calibration": scored.figures()["calibration_error"]}
        if method == "default":
            extra["codewords"] = codewords_share(model.model, closed.stream, plan.scored[:: len(plan.scored) // 100])
    return {"right": "".join(map(str, (guesses == plan.labels[plan.scored]).int().tolist())), **extra}


def codewords_share(model, stream, rows):
    """Of the top class's score, as a median over these images."""
    shares = []
    for found, frozen in stream.batches(rows, "explaining"):
        features = model.encoder.compute(frozen)
        for index in range(len(found)):
            one = explain_one(model, {k: x[[index]] for k, x in features.items()}, torch.zeros(3, 8, 8), None, None)
            shares.append(sum(codeword.contribution for codeword in one.codewords if codeword.named) / one.score)
    return float(np.median(shares))


def tables(results):
    cells = {
        cell: {method: torch.tensor([bit == "1" for bit in one["right"]]) for method, one in found.items()}
        for cell, found in results.items()
    }

    def fewer(method, rival):
        both = [found for found in cells.values() if {method, rival} <= set(found)]
        return f"{np.mean([1 - (~f[method]).sum() / (~f[rival]).sum() for f in both]):.0%}" if both else ""

    for probe, methods in TABLES.items():
        header("accuracy, %", *methods)
        for cell, found in cells.items():
            row(cell, *(f"{100 * found[m].float().mean():.1f}" if m in found else "" for m in methods))
        row(f"fewer errors than {probe}, mean", *(fewer(method, probe) for method in methods))
    header("lead in points, with its 95% interval", *(f"{ours} on {rival}" for ours, rival in PAIRS))
    for cell, found in cells.items():
        row(cell, *(lead(found[a], found[b]) if {a, b} <= set(found) else "" for a, b in PAIRS))
    row("fewer errors, mean", *(fewer(*pair) for pair in PAIRS))
    header("`default`", "calibration error", "the codewords' share of the score")
    for cell, found in results.items():
        row(cell, *(found.get("default", {}).get(key, "") for key in ("calibration", "codewords")))


def lead(ours, theirs):
    difference, (low, high) = paired_difference(ours, theirs).values()
    return f"{100 * difference:+.1f} ({100 * low:+.1f} to {100 * high:+.1f})"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("results", type=Path)
    parser.add_argument("--sets", nargs="+", default=["scene15", "miniplaces", "ucmerced"])
    parser.add_argument("--sizes", nargs="+", type=int, default=[2, 5, 20, 100])
    parser.add_argument("--methods", nargs="*", default=[method for table in TABLES.values() for method in table])
    parser.add_argument("--precision", default="32")
    args = parser.parse_args()
    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
    keep_freed_memory()
    results = json.loads(args.results.read_text()) if args.results.exists() else {}
    for method in args.methods:
        model_for.cache_clear()
        for name, size in ((name, size) for name in args.sets for size in args.sizes):
            data, cell = (
                DensePatchDataModule(args.data / name, per_class=size, val_fraction=0, check=False),
                f"{name}, {size}",
            )
            if method not in results.get(cell, {}) and len(data.images("train")) >= size * len(data.classes):
                results.setdefault(cell, {})[method] = outcome(method, data, args.precision)
                args.results.write_text(json.dumps(results))
    tables(results)


if __name__ == "__main__":
    main()
