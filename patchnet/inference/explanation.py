"""A class score, taken apart into the bias, the whole-image branches, and each codeword at each patch."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from patchnet.errors import PatchNetError, some
from patchnet.grid import PatchGrid, resize
from patchnet.inference.pictures import OnError, Pictures, batches
from patchnet.inference.prediction import ranked
from patchnet.nn.branch import BranchEncoder
from patchnet.nn.encoder import FeatureName, Features
from patchnet.nn.model import SceneModel
from patchnet.nn.vsad import VSAD

BLOCK = 1 << 23  # elements of per-patch codes held at a time
DAMPING = 0.5  # an entry counts as nearly cancelled below this share of its codeword's mean magnitude
Box = tuple[int, int, int, int]


class Codeword(NamedTuple):
    name: str  # an object class, or a branch's name and a number
    named: bool  # whether it is an object class
    contribution: float  # to the class score, summed over the branches that have it
    box: Box  # of the patch that gives the most of it


@dataclass(frozen=True)
class Explanation:
    """`score` = `bias` + the sum of `whole` + the codewords' contributions, and also `bias` + the sum of `heat`."""

    path: str | None
    image: Tensor  # (3, size, size) bytes, which boxes and heat refer to
    top: list[tuple[str, float]]
    label: str
    score: float
    bias: float
    whole: dict[str, float]  # by branch
    codewords: list[Codeword]  # the most in favour first
    heat: Tensor  # (size, size): the evidence of each patch and cell, spread over its box

    def nameable(self) -> list[Codeword]:
        """The codewords that are objects or, in a model without any, all of them."""
        return [codeword for codeword in self.codewords if codeword.named] or self.codewords


def explain(
    model: SceneModel, pictures: Pictures, label: str | None = None, on_error: OnError = None
) -> Iterator[Explanation]:
    if label is not None and label not in model.classes:
        raise PatchNetError(f"The model has no class {label!r}; it has {some(model.classes, 20)}.")
    cells = [_cells_of(tap) for tap in model.encoder.inputs if tap[1].region == "whole"]
    for paths, images in batches(model, pictures, on_error):
        with torch.no_grad():
            read = model.encoder.compute(images, [*model.encoder.inputs, *cells])
        for index, path in enumerate(paths):
            one = {tap: bags[index : index + 1] for tap, bags in read.items()}
            yield explain_one(model, one, images[index].cpu(), label, path)


@torch.no_grad()
def explain_one(
    model: SceneModel, read: Features, image: Tensor, label: str | None, path: str | None = None
) -> Explanation:
    """From what the encoder has read of one image."""
    head, branches, side = model.head, model.encoder.branches, model.encoder.grid.image_size
    image = image if image.shape[-1] == side else resize(image.float(), side).byte()
    inputs = {name: branch.inputs(read) for name, branch in branches.items()}
    codes = {name: branch.aggregation(*inputs[name]) for name, branch in branches.items()}
    outputs = head.outputs(codes)[0]
    scores = head.calibrated(outputs)
    target = int(scores.argmax()) if label is None else model.classes.index(label)
    # The score is a rising function of the class's lead over the mean class. Each term gets its share of that lead.
    lead, against_mean = outputs[target] - outputs.mean(), torch.full_like(outputs, -1 / len(outputs))
    against_mean[target] += 1
    against_mean *= scores[target] / lead if lead else 1 / (head.knee * head.temperature)
    whole, heat = {}, torch.zeros(side, side)
    found: dict[tuple[str, bool, int], tuple[float, float, Box]] = {}
    for name, weight in head.by_branch().items():
        branch, terms = branches[name], (weight * against_mean).sum(1) * codes[name][0]
        if branch.settings.region == "whole":
            whole[name], evidence = float(terms.sum()), _by_cell(model, branch, read, terms).cpu()
            heat += _spread(evidence, _boxes(branch, model.encoder.grid, len(evidence)), side)
            continue
        evidence = _by_patch(branch, inputs[name], terms).cpu()  # (N, K)
        boxes = _boxes(branch, model.encoder.grid, len(evidence))
        heat += _spread(evidence.sum(1), boxes, side)
        totals = terms.view(evidence.shape[1], -1).sum(1).cpu()
        peaks, places = (evidence * totals.sign()).max(0)
        strongest: list[Box] = [tuple(box) for box in boxes[places].tolist()]
        for key, total, peak, box in zip(_names(model, name), totals.tolist(), peaks.tolist(), strongest):
            before, best, best_box = found.get(key, (0.0, -1.0, box))
            found[key] = (before + total, max(peak, best), box if peak > best else best_box)
    codewords = [Codeword(name, named, total, box) for (name, named, _), (total, _, box) in found.items()]
    codewords.sort(key=lambda codeword: -codeword.contribution)
    bias, score = float((head.bias * against_mean).sum()), float(scores[target])
    return Explanation(
        path, image, ranked(model, scores.cpu(), 5), model.classes[target], score, bias, whole, codewords, heat
    )


def _by_patch(branch: BranchEncoder, inputs: list[Tensor], terms: Tensor) -> Tensor:
    """Share each entry's term of the score among the patches, as they share that entry before normalisation."""
    layer = branch.aggregation
    # Every encoding is a sum over patches, up to a factor, so each patch can be encoded as a bag of its own.
    chunks = list(zip(*(x.transpose(0, 1).split(max(1, BLOCK // len(terms))) for x in inputs)))
    if isinstance(layer, VSAD):  # linear in the probabilities, so one gradient does it, many times faster
        with torch.enable_grad():
            probabilities = inputs[1].detach().requires_grad_()
            raw = layer.encode(inputs[0], probabilities)
            (slope,) = torch.autograd.grad(raw, probabilities, _damped_ratio(terms, raw.detach()))
        shares = (slope * inputs[1])[0].index_select(1, layer.selected)
    else:
        ratio = _damped_ratio(terms, torch.stack([layer.encode(*chunk).sum(0) for chunk in chunks]).sum(0))
        shares = torch.cat([(layer.encode(*chunk) * ratio).sum((2, 3)) for chunk in chunks])
    # What the damping held back goes to the codeword's patches by their weight in it.
    weights = shares.abs() + 1e-30
    return shares + (terms.view(layer.codewords, -1).sum(1) - shares.sum(0)) * (weights / weights.sum(0))


def _damped_ratio(terms: Tensor, raw: Tensor) -> Tensor:
    """terms / raw, except where patches nearly cancel in an entry, which would give them huge opposite shares."""
    floor = DAMPING * raw.abs().mean((-2, -1), keepdim=True)
    return _ratio(terms, raw) * (raw.abs() / floor.clamp_min(1e-30)).clamp_max(1)


def _by_cell(model: SceneModel, branch: BranchEncoder, read: Features, terms: Tensor) -> Tensor:
    """A class activation map: the cells share a whole-image term evenly, but for how each differs from their mean."""
    tap = branch.sources[0]
    if _cells_of(tap) not in read or branch.settings.descriptor != "features" or branch.projection is not None:
        return terms.sum()[None]
    network, cells = model.encoder.networks[tap[0]], read[_cells_of(tap)][0]
    if tap[1].layer == network.backbone.last:
        bins = network.backbone.bins
        cells = network.backbone.embed_windows(cells[:, None, None].expand(-1, bins, bins, -1))
    slopes = _ratio(terms, read[tap][0, 0].float())[-cells.shape[1] :]  # a class token, which has no cells, comes first
    return (terms.sum() + ((cells - cells.mean(0)) * slopes).sum(1)) / len(cells)


def _cells_of(tap: Any) -> FeatureName:
    return (tap[0], tap[1]._replace(region="cells", logits=False))


def _ratio(terms: Tensor, raw: Tensor) -> Tensor:
    return torch.where(raw.abs() > 1e-20, terms.view_as(raw) / raw, 0)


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
    if not isinstance(branch.aggregation, VSAD):
        return [(f"{name} {index}", False, index) for index in range(branch.aggregation.codewords)]
    network = branch.sources[1][0]
    objects = model.encoder.networks[network].backbone.origin.classes
    selected = branch.aggregation.selected.tolist()
    return [(objects[index] if objects else f"{network} class {index}", True, index) for index in selected]
