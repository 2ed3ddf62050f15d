"""Checks CUDA against the CPU, times the layers, EM, a whole fit and the training steps, and gives a verdict on `auto`.

    python -m benchmarks.gpu

It needs no network, data or wandb. Without a GPU it rehearses at small sizes, with the kernels under Triton's
interpreter, and its times mean nothing. It exits with 1 if a check fails.
"""

import copy
import itertools
import os
import statistics
import sys
import tempfile
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext
from pathlib import Path
from unittest.mock import patch

import torch

CUDA = torch.cuda.is_available()
if not CUDA:
    os.environ["TRITON_INTERPRET"] = "1"

from benchmarks import training  # noqa: E402
from benchmarks.cases import LAYERS, layer_inputs  # noqa: E402
from benchmarks.timing import header, machine, median, row  # noqa: E402
from datamodules import DensePatchDataModule  # noqa: E402
from datamodules.scenes import CLASSES, draw_scene  # noqa: E402
from patchnet import SceneClassifier, fit, recipes  # noqa: E402
from patchnet.fitting.em import expect  # noqa: E402
from patchnet.functional import gaussian_scores  # noqa: E402
from patchnet.ops import plain  # noqa: E402

DEVICE = "cuda" if CUDA else "cpu"
SHAPES = [(32, 1800, 256, 100), (6, 4096, 1024, 256), (256, 147, 64, 128)] if CUDA else [(2, 20, 5, 6)]
EM_SHAPE = (1_000_000, 1024, 128) if CUDA else (100, 5, 6)
COMPILED = ("VSAD", "FisherVector")
PHOTOGRAPHS = 16_000 if CUDA else 3 * len(CLASSES)
failures = []


def check(name, found, expected, limit):
    error = float((found.detach().cpu().double() - expected.detach()).norm() / expected.detach().norm())
    if not error < limit:
        failures.append(name)
    return error


def outputs(layer, inputs):
    """The code before the root, whose slope would magnify rounding, and every gradient."""
    leaves = [x.detach().requires_grad_() for x in inputs]
    code = layer.encode(*leaves)
    slope = torch.randn(code.shape, generator=torch.Generator().manual_seed(0)).to(code)
    return [code, *torch.autograd.grad(code, [*leaves, *layer.parameters()], slope)]


def parity():
    header("relative error against float64", "backend", "TF32 allowed", "code", "worst gradient")
    for name, make in LAYERS.items():
        inputs = layer_inputs(name, 3, *((701, 70, 100) if CUDA else (40, 5, 6)))
        layer = make(inputs[0].shape[-1], 70 if CUDA else 5).fit(*inputs)
        expected = outputs(copy.deepcopy(layer).double(), [x.double() for x in inputs])
        for backend, tf32 in [("matmul", False), ("matmul", True), ("triton", True)]:
            torch.backends.cuda.matmul.fp32_precision = "tf32" if tf32 else "ieee"
            layer.backend = backend
            with torch.autocast(DEVICE, torch.bfloat16):
                found = outputs(layer.to(DEVICE), [x.to(DEVICE) for x in inputs])
            limits = [1e-4] + [1e-3] * len(found)
            errors = [check(f"{name} {backend}", *three) for three in zip(found, expected, limits)]
            row(name, backend, tf32, errors[0], max(errors[1:]))
    torch.backends.cuda.matmul.fp32_precision = "ieee"


def measured(function):
    """Milliseconds a call, among ten in a row, and the GB that it adds at its peak."""
    if not CUDA:
        return 1e3 * median(function, 1), 0.0
    function()
    torch.cuda.reset_peak_memory_stats()
    before, seconds = torch.cuda.memory_allocated(), median(lambda: all(function() for _ in range(10)), 7, DEVICE)
    return 100 * seconds, (torch.cuda.max_memory_allocated() - before) / 1e9


def shown(found):
    return "" if found is None else f"{found[0]:.3g} ({found[1]:.2f} GB)"


def layer_step(name, shape, backend, compiled):
    """Forward and backward. Compiled matrix products are bare ones, as a user's own PyTorch code would have."""
    inputs = [x.requires_grad_() for x in layer_inputs(name, *shape, DEVICE)]
    layer = LAYERS[name](shape[3], shape[2], backend=backend).to(DEVICE)
    slope, leaves = torch.randn(shape[0], layer.code_width, device=DEVICE), [*inputs, *layer.parameters()]
    if compiled:
        torch.compiler.reset()
        layer = torch.compile(layer, fullgraph=True, backend="inductor" if CUDA else "aot_eager")

    def step():
        with patch.object(plain, "product", torch.matmul) if compiled else nullcontext():
            return torch.autograd.grad(layer(*inputs), leaves, slope)

    return step


def layers():
    """Gives each case's milliseconds by back end and by whether it is compiled."""
    header("forward and backward, ms", "B, N, K, D", "matmul", "triton", "matmul, compiled", "triton, compiled")
    cases, ways = [], [("matmul", False), ("triton", False), ("matmul", True), ("triton", True)]
    for shape, name in itertools.product(SHAPES, LAYERS):
        found = {way: measured(layer_step(name, shape, *way)) for way in ways[: 4 if name in COMPILED else 2]}
        row(name, shape, *(shown(found.get(way)) for way in ways))
        cases.append({way: milliseconds for way, (milliseconds, _) in found.items()})
    return cases


def verdict(cases):
    def lead(is_compiled, is_peer_compiled):
        leads = [
            c["matmul", is_peer_compiled] / c["triton", is_compiled] for c in cases if ("matmul", is_peer_compiled) in c
        ]
        return statistics.geometric_mean(leads), f"{min(leads):.2g} to {max(leads):.2g} times as fast as"

    print(f"\nThe kernels are {lead(False, False)[1]} matrix products, and {lead(False, True)[1]} compiled ones.")
    print(f"In a compiled layer, they are {lead(True, True)[1]} compiled matrix products.")
    is_better = lead(False, False)[0] > 1.1 and not any("triton" in failure for failure in failures)
    print(f"Verdict: `auto` should be {'triton' if is_better else 'matmul'}.")


def e_step():
    count, codewords, width = EM_SHAPE
    points, means = torch.randn(count, width, device=DEVICE), torch.randn(codewords, width, device=DEVICE) / 4
    scores = gaussian_scores(means.new_full((codewords,), 1 / codewords), means, torch.ones_like(means))

    def torch_own():
        posteriors = (scores.bias + points @ scores.linear.T + points.square() @ scores.quadratic.T).softmax(1)
        return posteriors.sum(0), posteriors.T @ points, posteriors.T @ points.square()

    header("E-step, ms", "plain torch", "matmul", "triton")
    ours = [measured(lambda b=backend: expect(points, scores, means[0] * 0, 2, b)) for backend in ("matmul", "triton")]
    row(EM_SHAPE, *map(shown, [measured(torch_own), *ours]))


def models(folder):
    header("recipe, random weights", "fit, s", "probabilities against the CPU", "images/s", "in bfloat16")
    for recipe in ("fast", "default"):
        model = untrained(recipe, {"dir": folder})
        data, options = training.Noise(96 if CUDA else 6, model.image_size), {"accelerator": DEVICE, "devices": 1}
        seconds = fit(model, data, f"{folder}/{recipe}", trainer=options, wandb=False).metrics["seconds"]["total"]
        images = data.images[:4]
        with torch.no_grad():
            expected = model.cpu()(images).softmax(1).double()
            error = check(recipe, model.to(DEVICE)(images.to(DEVICE)).softmax(1), expected, 2e-2)
            batch, rates = data.images[:64].to(DEVICE), []
            for half in (False, True):
                with torch.autocast(DEVICE, torch.bfloat16, enabled=half):
                    rates.append(len(batch) / median(lambda m=model, b=batch: m(b), 5 if CUDA else 1, DEVICE))
        row(recipe, seconds, error, *rates)


def photograph(folder, number):
    label = list(CLASSES)[number % len(CLASSES)]
    (folder / label).mkdir(parents=True, exist_ok=True)
    draw_scene(label, number).image.resize((500, 375)).save(folder / f"{label}/{number}.jpg")


def whole_fit(folder):
    """From JPEG files to the report, with the share of that time in which a kernel or a copy runs."""
    with ProcessPoolExecutor() as pool:
        list(pool.map(photograph, itertools.repeat(folder / "photos"), range(PHOTOGRAPHS), chunksize=100))
    header("a fit from JPEG files, random weights", "images", "seconds", "device busy")
    for recipe in ("fast", "default"):
        model, data = untrained(recipe, {"max_gb": 0}), DensePatchDataModule(folder / "photos")
        with (
            torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA])
            if CUDA
            else nullcontext() as trace
        ):
            start = time.perf_counter()
            fit(model, data, folder / f"whole-{recipe}", trainer={"accelerator": DEVICE, "devices": 1}, wandb=False)
            seconds = time.perf_counter() - start
        busy = sum(event.self_device_time_total for event in trace.key_averages()) / 1e6 if CUDA else 0
        row(recipe, PHOTOGRAPHS, seconds, f"{busy / seconds:.0%}")


def untrained(recipe, cache):
    networks = {name: {"pretrained": False} for name in recipes.load(recipe)["model"]["networks"]}
    return SceneClassifier.from_recipe(recipe, networks=networks, cache=cache)


def main():
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    print(machine(DEVICE) + ("" if CUDA else "; a rehearsal, as there is no GPU"))
    with tempfile.TemporaryDirectory() as folder:
        parity()
        cases = layers()
        e_step()
        models(folder)
        whole_fit(Path(folder))
        training.steps(DEVICE, 64 if CUDA else 2, 30 if CUDA else 3, folder)
    verdict(cases)
    print(f"\nFailed: {sorted(set(failures))}" if failures else "\nAll checks passed.")
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
