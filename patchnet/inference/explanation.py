"""A class score, taken apart into the bias, the whole-image branches, and each codeword at each patch."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from PIL import Image
from torch import Tensor

from patchnet.errors import PatchNetError, some
from patchnet.grid import PatchGrid, resize
from patchnet.images.decoding import photograph
from patchnet.inference import evidence
from patchnet.inference.pictures import OnError, Pictures, batches
from patchnet.inference.prediction import ranked
from patchnet.nn.branch import BranchEncoder
from patchnet.nn.encoder import Features
from patchnet.nn.model import SceneModel

SHOWN_SIDE = 448  # the longer side of `Explanation.photograph`
MATTERS = 0.2  # a codeword's share of the strongest one's contribution, from which it is named
Box = tuple[int, int, int, int]


class Codeword(NamedTuple):
    name: str  # a word, an object class, or a branch's name and a number
    named: bool  # whether it is a word or an object class
    contribution: float  # to the class score, summed over the branches that have it
    box: Box  # of the patch that shows it best
    presence: float = 1.0  # its share of that patch


@dataclass(frozen=True)
class Explanation:
    """`score` = `bias` + the sum of `whole` + the codewords' contributions, and also `bias` + the sum of `heat`."""

    path: str | None
    image: Tensor  # (3, size, size) bytes, which boxes and heat refer to
    top: list[tuple[str, float]]
    label: str
    score: float
    bias: float
    whole: dict[str, float]  # by branch; that of the class names is one of them
    codewords: list[Codeword]  # the most in favour first
    heat: Tensor  # (size, size): the evidence of each patch and cell, spread over its box
    photograph: Image.Image  # in its own shape

    def nameable(self) -> list[Codeword]:
        """The codewords that have names or, in a model without any, all of them."""
        return [codeword for codeword in self.codewords if codeword.named] or self.codewords

    def mattering(self) -> list[Codeword]:
        """Those of them that are in the picture and that move the score, for or against."""
        least = max(
            MATTERS * max((abs(one.contribution) for one in self.nameable()), default=0), 0.005 * abs(self.score)
        )
        return [one for one in self.nameable() if abs(one.contribution) >= least and one.presence >= evidence.PRESENT]


def explain(
    model: SceneModel, pictures: Pictures, label: str | None = None, on_error: OnError = None
) -> Iterator[Explanation]:
    if label is not None and label not in model.classes:
        raise PatchNetError(f"The model has no class {label!r}; it has {some(model.classes, 20)}.")
    cells = [evidence.cells_of(name) for name in model.encoder.inputs if name[1].region == "whole"]
    for batch in batches(model, pictures, on_error, lambda picture: photograph(picture, SHOWN_SIDE, squash=False)):
        with torch.no_grad():
            features = model.encoder.compute(batch.images, [*model.encoder.inputs, *cells])
        for index, (path, image, shown) in enumerate(zip(batch.paths, batch.images.cpu(), batch.extras)):
            yield explain_one(
                model, {name: bags[index : index + 1] for name, bags in features.items()}, image, shown, label, path
            )


@torch.no_grad()
def explain_one(
    model: SceneModel, features: Features, image: Tensor, shown: Image.Image, label: str | None, path: str | None = None
) -> Explanation:
    """From what the encoder has computed of one image."""
    head, branches, grid = model.head, model.encoder.branches, model.encoder.grid
    inputs = {name: branch.inputs(features) for name, branch in branches.items()}
    codes = {name: branch.aggregation(*inputs[name]) for name, branch in branches.items()}
    outputs = head.outputs(codes)[0]
    scores = head.calibrated(outputs)
    target = int(scores.argmax()) if label is None else model.classes.index(label)
    # The score is a rising function of the class's lead over the mean class. Each term gets its share of that lead.
    lead, against_mean = outputs[target] - outputs.mean(), torch.full_like(outputs, -1 / len(outputs))
    against_mean[target] += 1
    against_mean *= scores[target] / lead if lead else 1 / (head.knee * head.temperature)
    whole, heat, found = {}, torch.zeros(grid.image_size, grid.image_size), dict[tuple[str, bool, int], Codeword]()
    for name, weight in head.by_branch().items():
        branch, terms = branches[name], (weight * against_mean).sum(1) * codes[name][0]
        if branch.settings.region == "whole":
            whole[name], shares = float(terms.sum()), evidence.by_cell(model, branch, features, terms).cpu()
            heat += _spread(shares, _boxes(branch, grid, len(shares)), grid.image_size)
            continue
        shares = evidence.by_patch(branch.aggregation, inputs[name], terms).cpu()  # (N, K)
        boxes = _boxes(branch, grid, len(shares))
        heat += _spread(shares.sum(1), boxes, grid.image_size)
        presence, places = evidence.clearest(branch.aggregation, inputs[name], shares, boxes)
        for key, total, box, share in zip(
            _names(model, name), shares.sum(0).tolist(), boxes[places].tolist(), presence.tolist()
        ):
            old = found.get(key, Codeword(*key[:2], 0.0, tuple(box), share))
            found[key] = old._replace(contribution=old.contribution + total)
    codewords = sorted(found.values(), key=lambda codeword: -codeword.contribution)
    top, image = (
        ranked(model, head.probabilities(codes)[0].cpu(), 5),
        resize(image.float(), grid.image_size).round().byte(),
    )
    bias, score = float((head.bias * against_mean).sum()), float(scores[target])
    return Explanation(path, image, top, model.classes[target], score, bias, whole, codewords, heat, shown)


def _boxes(branch: BranchEncoder, grid: PatchGrid, patches: int) -> Tensor:
    if branch.settings.sizes is not None:
        return PatchGrid(grid.image_size, branch.settings.sizes, grid.positions, grid.mirror).boxes
    edges = torch.linspace(0, grid.image_size, round(patches**0.5) + 1).round().long()
    return torch.cat([torch.cartesian_prod(ends, ends).flip(1) for ends in (edges[:-1], edges[1:])], dim=1)


def _spread(values: Tensor, boxes: Tensor, side: int) -> Tensor:
    pixels = torch.arange(side)
    across, down = (((pixels >= boxes[:, [axis]]) & (pixels < boxes[:, [axis + 2]])).float() for axis in (0, 1))
    return (down * (values / (across.sum(1) * down.sum(1)))[:, None]).T @ across


def _names(model: SceneModel, name: str) -> list[tuple[str, bool, int]]:
    """For each codeword: its name, whether that is an object's, and a number that tells namesakes apart."""
    branch = model.encoder.branches[name]
    if not branch.aggregation.takes_logits:
        return [(f"{name} {index}", False, index) for index in range(branch.aggregation.codewords)]
    network = branch.sources[1][0]
    objects = model.encoder.networks[network].backbone.origin.classes
    selected = branch.aggregation.selected.tolist()
    return [(objects[index] if objects else f"{network} class {index}", True, index) for index in selected]
