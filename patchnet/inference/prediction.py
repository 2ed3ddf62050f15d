"""Labels and codes for a stream of pictures."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from patchnet.errors import PatchNetError
from patchnet.inference.pictures import OnError, Pictures, batches
from patchnet.nn.model import SceneModel

UNSURE = "unsure"


class Prediction(NamedTuple):
    path: str | None  # None for a picture in memory
    label: str
    probability: float  # of the top class
    top: list[tuple[str, float]]  # the most probable classes, best first


def predict(
    model: SceneModel, pictures: Pictures, top_k: int = 1, threshold: float = 0.0, on_error: OnError = None
) -> Iterator[Prediction]:
    if top_k < 1 or not 0 <= threshold <= 1:
        raise PatchNetError(f"top_k must be 1 or more and the threshold 0 to 1, not {top_k} and {threshold}.")

    def label(paths: list[str | None], images: Tensor) -> Iterator[Prediction]:
        with torch.no_grad():
            probabilities = model.probabilities(images).cpu()
        for path, row in zip(paths, probabilities):
            top = ranked(model, row, top_k)
            yield Prediction(path, top[0][0] if top[0][1] >= threshold else UNSURE, top[0][1], top)

    return (found for batch in batches(model, pictures, on_error) for found in label(*batch[:2]))


def ranked(model: SceneModel, probabilities: Tensor, count: int) -> list[tuple[str, float]]:
    values, indices = probabilities.topk(min(count, len(probabilities)))
    return [(model.classes[index], value) for index, value in zip(indices.tolist(), values.tolist())]


def embed(
    model: SceneModel, pictures: Pictures, dimensions: int | None = None, on_error: OnError = None
) -> Iterator[tuple[list[str | None], np.ndarray]]:
    """Batches of paths and unit-length codes: the weighted branches joined, in `dimensions` if that is fewer.

    The reduction is a fixed random sketch, so codes from separate calls can be compared. It keeps a cosine to within
    about 1 / √dimensions.
    """
    if dimensions is not None and dimensions < 1:
        raise PatchNetError(f"dimensions must be 1 or more, not {dimensions}.")
    width = len(model.head.weight)
    # NumPy promises that this generator's stream never changes.
    random = np.random.RandomState(0)
    order, signs = (torch.from_numpy(x).to(model.device) for x in (random.permutation(width), random.rand(width) < 0.5))
    for paths, images, _ in batches(model, pictures, on_error):
        with torch.no_grad():
            codes = model.head.weighted(model.encoder(images))
        if dimensions is not None and dimensions < width:
            codes = torch.nn.functional.pad(torch.where(signs, codes, -codes)[:, order], (0, -width % dimensions))
            codes = codes.unflatten(1, (-1, dimensions)).sum(1)
        yield paths, torch.nn.functional.normalize(codes).cpu().numpy()
