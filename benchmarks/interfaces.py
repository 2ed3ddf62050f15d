"""Every command's wall time and peak memory, on few and on many images, and the backbone's share of a prediction.

python -m benchmarks.interfaces DATA [RECIPE]

DATA holds train/ and test/ class folders. Each fit starts from an empty cache.
"""

import sys
import tempfile
import time
from pathlib import Path

import torch

from benchmarks.timing import header, machine, metrics, row, run
from patchnet import SceneClassifier
from patchnet.backbones.timm_style import TimmBackbone as Backbone
from patchnet.cli import keep_freed_memory
from patchnet.features.runtime import fastest_precision
from patchnet.images import find_images


def backbone_share(model, paths):
    spent, real = [], Backbone.run

    def watched(*arguments):
        start = time.perf_counter()
        outputs = real(*arguments)
        spent.append(time.perf_counter() - start)
        return outputs

    model.predict(paths[:8])
    Backbone.run, start = watched, time.perf_counter()
    model.predict(paths)
    seconds, Backbone.run = time.perf_counter() - start, real
    return seconds, sum(spent) / seconds


def main(root, recipe="default"):
    keep_freed_memory()
    print(machine())
    images = list(find_images(Path(root) / "test"))
    header(f"`{recipe}`", "images", "seconds", "peak GB")
    with tempfile.TemporaryDirectory() as name:
        out, few = Path(name), ["--data.root", root, "--data.per_class", 5, "--data.test_per_class", 5]

        def command(title, count, *words):
            seconds, peak, _ = run(*words, environment={"PATCHNET_CACHE": f"{name}/cache"})
            row(title, count() if callable(count) else count, seconds, peak)

        def used(folder):
            return lambda: 2 * metrics(out / folder)["images"]

        for words in (["--help"], ["fit", "--help"]):  # their peak would be this process's, which a child inherits
            row(" ".join(words), "", run(*words)[0], "")
        command("fit, the demo", 90, "fit", "--config", recipe, "--out", out / "demo")
        command("fit", used("run"), "fit", "--config", recipe, "--out", out / "run", *few)
        command("fit again, from the cache", used("again"), "fit", "--config", recipe, "--out", out / "again", *few)
        row("of which the report", "", metrics(out / "again")["seconds"]["report"], "")
        command("pretrain", used("net"), "pretrain", "--out", out / "net", *few)
        command("test", metrics(out / "run")["images"], "test", out / "run", *few)
        for count, paths in ((1, images[:1]), (len(images), [Path(root) / "test"])):
            command("predict", count, "predict", out / "run", *paths)
            command("embed", count, "embed", out / "run", *paths, "--out", out / "codes.npz")
        if fastest_precision(torch.device("cpu")) != "32-true":
            command("predict in bfloat16", len(images), "predict", out / "run", *paths, "--precision", "bf16-mixed")
        for count in (1, 100):
            command("explain", count, "explain", out / "run", *images[:count], "--out", out / "why")
        command("export", "", "export", out / "run", "--out", out / "model.onnx")
        model = SceneClassifier.load_from_checkpoint(out / "run")
        row("Python: predict", 1, backbone_share(model, images[:1])[0], "")
        seconds, share = backbone_share(model, images[:100])
        row(f"Python: predict, {share:.0%} of it in the backbones", 100, seconds, "")


if __name__ == "__main__":
    main(*sys.argv[1:])
