"""Where codes wait for the head: on the device or in memory while they fit, and in a mapped file beyond that."""

import os
import tempfile
from collections.abc import Iterable, Mapping
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from patchnet.errors import PatchNetError
from patchnet.features.runtime import Aside, Runtime

MOST_IN_MEMORY = 2 * 10**9  # bytes
DEVICE_SHARE = 0.4  # of a GPU's free memory; the head's solver needs the rest


def collect(
    batches: Iterable[tuple[np.ndarray, Mapping[str, Tensor]]],
    rows: Tensor,
    widths: Mapping[str, int],
    runtime: Runtime,
    folder: Path,
    dtype: torch.dtype = torch.float32,
) -> dict[str, Tensor]:
    """Each branch's codes (len(rows), width) in the order of the sorted `rows`, from batches in any order."""
    size, device, order = dtype.itemsize * len(rows) * sum(widths.values()), runtime.device, rows.numpy()
    on_device = size <= _room(device)
    if on_device or size <= MOST_IN_MEMORY:
        flat = torch.empty(size // dtype.itemsize, dtype=dtype, device=device if on_device else "cpu")
    else:
        flat = _mapped(size, folder).view(dtype)
    parts = flat.split([len(rows) * width for width in widths.values()])
    stored = {name: part.view(len(rows), width) for (name, width), part in zip(widths.items(), parts)}

    def store(places: Tensor, codes: Mapping[str, Tensor]) -> None:
        for name, code in codes.items():
            stored[name].index_copy_(0, places, code.to(dtype))

    aside = Aside(device)
    for found, codes in batches:
        places = torch.from_numpy(order.searchsorted(found))
        if on_device:
            store(runtime.moved(places), codes)
        else:
            aside.submit(partial(store, places), dict(codes))
    aside.finish()
    return stored


def _room(device: torch.device) -> float:
    if device.type == "cuda":
        return DEVICE_SHARE * torch.cuda.mem_get_info(device)[0]
    return MOST_IN_MEMORY


def _mapped(size: int, folder: Path) -> Tensor:
    """The system deletes the file, even after a kill."""
    try:
        with tempfile.TemporaryFile(dir=folder if os.access(folder, os.W_OK) else None) as file:
            if hasattr(os, "posix_fallocate"):  # writing to a mapped file on a full disk would kill the process
                os.posix_fallocate(file.fileno(), 0, size)
            return torch.from_numpy(np.memmap(file, np.uint8, "w+", shape=size))
    except OSError as error:
        remedy = "Free some space, or set --model.cache.dir to another disk."
        raise PatchNetError(f"The codes need {size / 1e9:.1f} GB in {folder}: {error.strerror}. {remedy}") from error
