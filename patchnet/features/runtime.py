"""The device and precision that networks run at, and copies to and from it that do not make the host wait."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from lightning.pytorch import Trainer
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor

from patchnet.errors import PatchNetError

T = TypeVar("T")
MOST_WAITING = 8  # batches on their way to the disk


def fastest_precision(device: torch.device) -> str:
    """bfloat16 where the hardware multiplies it itself, and float32 elsewhere."""
    if device.type == "cuda":
        return "bf16-mixed" if torch.cuda.get_device_capability(device)[0] >= 8 else "32-true"
    able = torch.cpu.get_capabilities() if device.type == "cpu" else {}
    return "bf16-mixed" if able.get("avx512_bf16") or able.get("amx_bf16") else "32-true"


@dataclass(frozen=True)
class Runtime:
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    autocast: Callable[[], AbstractContextManager[Any]] = nullcontext

    @classmethod
    def of(cls, trainer: Trainer) -> "Runtime":
        if trainer.precision not in ("32-true", "16-mixed", "bf16-mixed"):
            raise PatchNetError(
                f"Codebooks need float32 weights: use precision 32 or bf16-mixed, not {trainer.precision}."
            )
        return cls(trainer.strategy.root_device, trainer.precision_plugin.forward_context)

    def batch_size(self, patches: int = 1) -> int:
        """For a pass without gradients over images of this many patches."""
        most, most_patches = (16, 4096) if self.device.type == "cpu" else (128, 65_536)
        return max(1, min(most, most_patches // patches))

    @contextmanager
    def inference(self) -> Iterator[None]:
        with torch.no_grad(), self.autocast():
            yield

    def synchronise(self) -> None:
        if self.device.type in ("cuda", "mps"):
            torch.accelerator.synchronize(self.device)

    def moved(self, batch: T) -> T:
        return apply_to_collection(batch, Tensor, Tensor.to, self.device, non_blocking=self.device.type != "mps")

    def ahead(self, batches: Iterable[T]) -> Iterator[T]:
        """Pinned `batches` on the device. On CUDA each copy has its own stream, and overlaps the batches before it."""
        if self.device.type != "cuda":
            yield from map(self.moved, batches)
            return
        copies, work = torch.cuda.Stream(self.device), torch.cuda.current_stream(self.device)
        for batch in batches:
            with torch.cuda.stream(copies):
                batch = self.moved(batch)
            work.wait_stream(copies)
            apply_to_collection(batch, Tensor, Tensor.record_stream, work)
            yield batch


class Aside:
    """Copies tensors to the host and hands them to a function in another thread, while the device goes on."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.thread, self.waiting = device, ThreadPoolExecutor(1), deque[Future[None]]()
        self.copies = torch.cuda.Stream(device) if device.type == "cuda" else None

    @property
    def is_behind(self) -> bool:
        while self.waiting and self.waiting[0].done():
            self.waiting.popleft().result()
        return len(self.waiting) >= MOST_WAITING

    def submit(self, use: Callable[[Any], None], tensors: object) -> None:
        if self.is_behind:
            self.waiting[0].result()
        if self.copies is not None:
            self.copies.wait_stream(torch.cuda.current_stream(self.device))
            apply_to_collection(tensors, Tensor, Tensor.record_stream, self.copies)
        with nullcontext() if self.copies is None else torch.cuda.stream(self.copies):
            on_host = apply_to_collection(tensors, Tensor, Tensor.to, "cpu", non_blocking=self.device.type != "mps")
        copied = None if self.copies is None else self.copies.record_event()

        def finish() -> None:
            if copied is not None:
                copied.synchronize()
            use(on_host)

        self.waiting.append(self.thread.submit(finish))

    def finish(self) -> None:
        while self.waiting:
            self.waiting.popleft().result()
