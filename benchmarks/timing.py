"""What the benchmarks share: a timer, the machine's description, and a command's time and memory."""

import json
import os
import platform
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import torch


def timed(function, repeats=7, device="cpu"):
    """The 10th, 50th and 90th percentile of its seconds, after a warm-up."""
    wait = torch.cuda.synchronize if str(device).startswith("cuda") else lambda: None
    time.sleep(0.25)  # the thread pool of the library that ran before spins for a while
    seconds = []
    for _ in range(repeats + 1):
        wait()
        start = time.perf_counter()
        function()
        wait()
        seconds.append(time.perf_counter() - start)
    return np.percentile(seconds[1:], [10, 50, 90])


def median(function, repeats=7, device="cpu"):
    return float(timed(function, repeats, device)[1])


def machine(device="cpu"):
    name = (
        torch.cuda.get_device_name() if str(device).startswith("cuda") else torch.cpu.get_capabilities().get("cpu_name")
    )
    return f"{name}, {torch.get_num_threads()} threads, torch {torch.__version__}, Python {platform.python_version()}"


def run(*words, module="patchnet", environment=None):
    """Runs `python -m module`, and gives its seconds, its peak memory in GB and its stdout."""
    start = time.perf_counter()
    command = [sys.executable, "-m", module, *map(str, words)]
    process = subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env={**os.environ, **(environment or {})})
    output = process.stdout.read()
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"failed: {' '.join(command)}")
    return time.perf_counter() - start, usage.ru_maxrss / (1e9 if sys.platform == "darwin" else 1e9 / 1024), output


def planned(model, datamodule, **options):
    """The data with its plan, and the runtime, as a run makes them."""
    from patchnet.data.loaders import loaders_of
    from patchnet.pipeline.trainers import Trainers

    trainers = Trainers({"devices": 1, **options})
    trainers.prepare(datamodule, model)
    return model.planned(loaders_of(datamodule), datamodule, trainers.runtime, refit=True), trainers.runtime


def metrics(folder):
    return json.loads((Path(folder) / "metrics.json").read_text())


def row(*cells):
    print(
        "| " + " | ".join(f"{cell:.3g}" if isinstance(cell, float) else str(cell) for cell in cells) + " |", flush=True
    )


def header(*cells):
    print()
    row(*cells)
    row(*["---"] * len(cells))
