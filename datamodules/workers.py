"""The processes and threads that decode images."""

import os
import signal
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import torch
from lightning.pytorch.plugins.environments import SLURMEnvironment, TorchElasticEnvironment
from lightning.pytorch.utilities import suggested_max_num_workers
from torch.utils.data import get_worker_info

from patchnet import ranks

T = TypeVar("T")
MOST_WORKERS = 14


def worker_count(given: int | None, batches: int) -> int:
    """The user's, or else as many as a GPU needs. Without one, the network wants the cores."""
    if given is not None:
        return given
    return min(MOST_WORKERS, free_cores(), batches // 4) if torch.cuda.is_available() else 0


def mapped(function: Callable[[Any], T], items: list[Any]) -> list[T]:
    """In the network's threads, which wait for this batch, or one by one in a worker."""
    if get_worker_info() is not None:
        return list(map(function, items))
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        return list(pool.map(function, items))


def free_cores() -> int:
    """For this process's workers. Under srun each process has its own cores; otherwise they share them."""
    if SLURMEnvironment.detect() and not TorchElasticEnvironment.detect():
        return min(suggested_max_num_workers(1), int(os.environ.get("SLURM_CPUS_PER_TASK", MOST_WORKERS)) - 1)
    here = int(os.environ.get("LOCAL_WORLD_SIZE", min(ranks.count(), torch.cuda.device_count() or 1)))
    return suggested_max_num_workers(here)


def obey_parent_only(_: int) -> None:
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
