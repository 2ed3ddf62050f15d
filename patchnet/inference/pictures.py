"""Files, folders, PIL images, arrays and tensors as a stream of batches, decoded ahead of the network."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from patchnet.errors import PatchNetError
from patchnet.images import Picture, UnreadableImage, as_pixels, find_images
from patchnet.nn.model import SceneModel
from patchnet.progress import progress

Pictures = Picture | Iterable[Picture]
OnError = Callable[[UnreadableImage], None] | None


def listed(pictures: Pictures, on_error: OnError = None) -> Iterator[Picture]:
    """Each picture, with folders opened at any depth and a batch (B, ...) taken apart."""
    if isinstance(pictures, str | os.PathLike):
        path = Path(pictures).expanduser()
        if not path.is_dir():
            yield path
            return
        found = find_images(path)
        first = next(found, None)
        if first is None:
            _report(UnreadableImage(f"{path} (a folder without photographs)"), on_error)
            return
        yield first
        yield from found
    elif isinstance(pictures, Image.Image) or (isinstance(pictures, Tensor | np.ndarray) and pictures.ndim != 4):
        yield pictures
    elif isinstance(pictures, Iterable) and not isinstance(pictures, bytes):
        for item in pictures:
            yield from listed(item, on_error)
    else:
        raise PatchNetError(f"Expected paths, PIL images, arrays or tensors, not {type(pictures).__name__}.")


class Batch(NamedTuple):
    paths: list[str | None]  # None for a picture in memory
    images: Tensor  # (B, 3, size, size) bytes, on the model's device
    extras: list[Any]


def batches(
    model: SceneModel, pictures: Pictures, on_error: OnError = None, extra: Callable[[Picture], Any] = lambda _: None
) -> Iterator[Batch]:
    """An unreadable file goes to `on_error` and is left out; without `on_error`, it raises."""
    model.require_fitted()
    size, ready = 8 if model.device.type == "cpu" else 64, list[tuple[str | None, Tensor, Any]]()

    def decode(picture: Picture) -> tuple[str | None, Tensor, Any]:
        return (
            str(picture) if isinstance(picture, Path) else None,
            as_pixels(picture, model.encoder.image_size),
            extra(picture),
        )

    def batch() -> Batch:
        paths, images, extras = zip(*ready)
        ready.clear()
        return Batch(list(paths), torch.stack(images).to(model.device), list(extras))

    on_disk = isinstance(pictures, list) and all(isinstance(item, str | os.PathLike) for item in pictures)
    total = sum(1 for _ in listed(pictures, lambda _: None)) if on_disk or isinstance(pictures, str | Path) else None
    for future in progress(_ahead(decode, listed(pictures, on_error), 2 * size), "images", total, "image"):
        try:
            ready.append(future.result())
        except UnreadableImage as error:
            _report(error, on_error)
        if len(ready) == size:
            yield batch()
    if ready:
        yield batch()


def _ahead(decode: Callable[[Picture], Any], pictures: Iterator[Picture], count: int) -> Iterator[Future[Any]]:
    # Pillow releases the interpreter's lock while it decodes, so threads are enough.
    with ThreadPoolExecutor(min(16, os.cpu_count() or 1)) as pool:
        waiting: deque[Future[Any]] = deque()
        for picture in pictures:
            waiting.append(pool.submit(decode, picture))
            if not isinstance(picture, Path):
                waiting[-1].result()  # the caller may reuse its buffer, as a video reader does
            if len(waiting) > count:
                yield waiting.popleft()
        yield from waiting


def _report(error: UnreadableImage, on_error: OnError) -> None:
    if on_error is None:
        raise UnreadableImage(f"Cannot read {error}.") from error
    on_error(error)
