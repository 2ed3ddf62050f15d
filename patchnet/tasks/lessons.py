"""What a teacher says of each image and of each box on its grid. The teacher runs once, and is not kept."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from patchnet import ranks
from patchnet.cache import cache_folder
from patchnet.data.plan import FitData
from patchnet.errors import PatchNetError, some
from patchnet.features.codes import collect
from patchnet.features.runtime import Runtime
from patchnet.features.stream import FeatureStream
from patchnet.fitting.sampling import evenly
from patchnet.nn.branch import classifiers
from patchnet.nn.model import SceneModel
from patchnet.nn.projection import Projection
from patchnet.ops import product
from patchnet.settings import Branch, Cache
from patchnet.words import matched

WIDTH = 256  # of the descriptors that are kept
MOST_BOXES = 200
SAMPLE_IMAGES = 256


class Lesson(NamedTuple):
    """A batch for the student."""

    images: Tensor
    labels: Tensor  # -1 for an image without one
    descriptors: Tensor  # (B, N, WIDTH)
    scores: Tensor  # (B, C)
    familiar: Tensor  # (B)


class Lessons:
    """Each rank has the descriptors of its own `rows`, and `scores` and `familiar` for every row of the data.

    Word logits and class scores are nearly linear in a box's descriptor, so only that is stored.
    """

    def __init__(self, teacher: SceneModel, data: FitData, cache: Cache, runtime: Runtime) -> None:
        (source, plan), encoder = data, teacher.encoder
        order = matched_classes(teacher, list(plan.classes))
        name = classifiers(encoder.networks)[0]
        encoder = encoder.with_branches({**encoder.branches, " boxes": Branch("average", name, width=None)})
        backbone, (wanted,) = encoder.networks[name].backbone, encoder.branches[" boxes"].sources
        stream, some_boxes = FeatureStream(encoder, source, cache, runtime), -(-len(encoder.grid) // MOST_BOXES)
        self.words = backbone.origin.classes or [f"class {index}" for index in range(backbone.classes)]
        self.boxes = encoder.grid.boxes[::some_boxes] * (2 / encoder.grid.image_size) - 1
        self.all_rows = (plan.train | plan.unlabelled).nonzero()[:, 0]
        self.rows, self.source = ranks.share(self.all_rows), source

        with runtime.inference():
            batches = stream.batches(self.rows[evenly(plan.labels[self.rows] + 1, SAMPLE_IMAGES)], "sample", keep=True)
            sample = torch.cat(
                [encoder.compute(x, [wanted])[wanted][:, ::some_boxes].flatten(0, 1) for _, x in batches]
            )
            logits = backbone.classify(sample).float()
        project = Projection(sample.shape[1], min(WIDTH, sample.shape[1]), 0.25).to(runtime.device).fit(sample)
        ranks.agree(project.requires_grad_(False))
        self.to_words = ranks.from_first(_regression(project(sample), logits).cpu())

        def taught() -> Iterator[tuple[np.ndarray, dict[str, Tensor]]]:
            for rows, frozen in stream.batches(self.rows, "teacher"):
                with runtime.inference():
                    features = encoder.compute(frozen)
                    codes = {key: branch(features) for key, branch in teacher.encoder.branches.items()}
                boxes, head = project(features[wanted][:, ::some_boxes]), teacher.head.requires_grad_(False)
                image = torch.column_stack([boxes.mean(1), head(codes), head.familiar(codes)])
                yield rows, {"boxes": boxes.flatten(1), "image": image}

        width, classes = len(self.to_words), len(teacher.to(runtime.device).classes)
        widths = {"boxes": len(self.boxes) * width, "image": width + classes + 1}
        stored = collect(taught(), self.rows, widths, runtime, cache_folder(cache), torch.float16)
        self.descriptors = stored["boxes"].unflatten(1, (-1, width))
        means, scores, familiar = ranks.in_order(self.rows, stored["image"]).cpu().float().split([width, classes, 1], 1)
        self.to_classes = _regression(means, scores[:, order])
        self.scores, self.familiar = torch.zeros(len(plan.labels), len(order)), torch.zeros(len(plan.labels))
        self.scores[self.all_rows], self.familiar[self.all_rows] = scores[:, order], familiar[:, 0]

    def of(self, rows: np.ndarray, images: Tensor, labels: Tensor) -> Lesson:
        places = torch.from_numpy(self.rows.numpy().searchsorted(rows)).to(self.descriptors.device, non_blocking=True)
        return Lesson(images, labels, self.descriptors[places], self.scores[rows], self.familiar[rows])


def matched_classes(teacher: SceneModel, classes: list[str]) -> list[int]:
    """The teacher's number for each of `classes`. Raises if it cannot teach them."""
    if not classifiers(teacher.encoder.networks):
        raise PatchNetError("The teacher has no network with words or classes to name its patches; choose another.")
    names = matched(classes, teacher.classes)
    if unknown := [name for name in classes if names[name] not in teacher.classes]:
        raise PatchNetError(f"The teacher does not know {some(unknown)}; it has {some(teacher.classes)}.")
    return [teacher.classes.index(names[name]) for name in classes]


def _regression(inputs: Tensor, targets: Tensor) -> Tensor:
    """The ridge regression's slopes (D, T)."""
    inputs = inputs - inputs.mean(0)
    scatter, moments = product(inputs.T, inputs).cpu(), product(inputs.T, targets - targets.mean(0)).cpu()
    scatter.diagonal().add_(1e-6 + scatter.trace() / len(inputs))
    return torch.linalg.solve(scatter, moments)
