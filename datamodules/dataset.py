"""Labelled files as a Dataset, and its loader."""

import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, get_worker_info

from datamodules.items import Item
from patchnet.images import read_image


class LabelledImages(Dataset[tuple[Tensor, int]]):
    """Each photograph as (3, size, size) bytes, with its class's place in `classes`."""

    def __init__(self, items: list[Item], classes: list[str], size: int) -> None:
        places = {name: place for place, name in enumerate(classes)}
        self.paths, self.labels = [str(item.path) for item in items], [places[item.label] for item in items]
        self.classes, self.size = classes, size

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, row: int) -> tuple[Tensor, int]:
        return read_image(self.paths[row], self.size), self.labels[row]

    def __getitems__(self, rows: list[int]) -> list[tuple[Tensor, int]]:
        if get_worker_info() is not None:
            return [self[row] for row in rows]
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:  # the network's threads wait for this batch
            return list(pool.map(self.__getitem__, rows))


def loader(
    images: LabelledImages, batch_size: int, workers: int | None, shuffle: bool
) -> DataLoader[tuple[Tensor, int]]:
    gpus = torch.cuda.device_count()
    if workers is None:
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        workers = min(12, cores // gpus - 1, len(images) // (4 * batch_size)) if gpus else 0
    return DataLoader(
        images,
        batch_size,
        shuffle=shuffle,
        num_workers=max(0, workers),
        pin_memory=bool(gpus),
        persistent_workers=shuffle and workers > 0,
        worker_init_fn=_obey_parent_only,
    )


def _obey_parent_only(_: int) -> None:
    """Ctrl-C and a scheduler's SIGTERM reach the workers too, whose death would stop the run before it has saved."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if not hasattr(signal, "sigwaitinfo"):
        return

    def wait() -> None:
        while signal.sigwaitinfo({signal.SIGTERM}).si_pid != os.getppid():
            pass
        os._exit(0)

    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
    threading.Thread(target=wait, daemon=True).start()
