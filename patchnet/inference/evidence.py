"""Sharing a branch's terms of a score among the places in the picture that gave them."""

from typing import Any

import torch
from torch import Tensor

from patchnet.nn.aggregation import Aggregation
from patchnet.nn.branch import BranchEncoder
from patchnet.nn.encoder import FeatureName, Features
from patchnet.nn.model import SceneModel
from patchnet.nn.presence import PresenceCode
from patchnet.nn.vsad import VSAD

BLOCK = 1 << 23  # elements of per-patch codes held at a time
DAMPING = 0.5  # an entry counts as nearly cancelled below this share of its codeword's mean magnitude
PRESENT = 0.1  # a codeword's share of a patch, from which the patch can be said to show it
MAP_SIDE = 28
PEAK = 1 / 3  # where a peak begins, from a map's mean to its maximum


def by_patch(layer: Aggregation, inputs: list[Tensor], terms: Tensor) -> Tensor:
    """(N, K). Each entry's term goes to the patches as they share that entry before normalisation."""
    if isinstance(layer, PresenceCode):
        assignments, centred = layer.assignments(inputs[1])[0], inputs[0][0] - layer.mean
        shares = assignments * (centred @ _ratio(terms, assignments.T @ centred).T)
    elif isinstance(layer, VSAD):  # linear in the probabilities, so one gradient does it, many times faster
        with torch.enable_grad():
            probabilities = inputs[1].detach().requires_grad_()
            raw = layer.encode(inputs[0], probabilities)
            (slope,) = torch.autograd.grad(raw, probabilities, _damped_ratio(terms, raw.detach()))
        shares = (slope * inputs[1])[0].index_select(1, layer.selected)
    else:  # a sum over patches, up to a factor, so each patch can be encoded as a bag of its own
        chunks = list(zip(*(x.transpose(0, 1).split(max(1, BLOCK // len(terms))) for x in inputs)))
        ratio = _damped_ratio(terms, torch.stack([layer.encode(*chunk).sum(0) for chunk in chunks]).sum(0))
        shares = torch.cat([(layer.encode(*chunk) * ratio).sum((2, 3)) for chunk in chunks])
    # What the damping held back goes to the codeword's patches by their weight in it.
    weights = shares.abs() + 1e-30
    return shares + (terms.view(layer.codewords, -1).sum(1) - shares.sum(0)) * (weights / weights.sum(0))


def clearest(layer: Aggregation, inputs: list[Tensor], shares: Tensor, boxes: Tensor) -> tuple[Tensor, Tensor]:
    """For each codeword, how much of a patch it takes at most, and which of the `boxes` shows it best.

    A codeword without a name is wherever it gives the most evidence.
    """
    if isinstance(layer, PresenceCode):
        # The logits as the network gives them, and not softened: this asks what a patch shows.
        most = (inputs[1][0].float().index_select(1, layer.selected) + layer.bias).softmax(1).amax(0)
        return most.cpu(), located(layer.assignments(inputs[1])[0].cpu(), boxes)
    if isinstance(layer, VSAD):
        return torch.ones(layer.codewords), located(inputs[1][0].index_select(1, layer.selected).float().cpu(), boxes)
    return torch.ones(layer.codewords), (shares * shares.sum(0).sign()).argmax(0)


def located(assignments: Tensor, boxes: Tensor) -> Tensor:
    """From (N, K), the box that best encloses the peak of each codeword's map, to which all patches contribute.

    The one patch with the highest assignment will not do. A transformer's background tokens take on the look of an
    object beside them, and such a patch lies on its object only about six times in ten.
    """
    ends, edges = boxes[..., None] * (MAP_SIDE / boxes.max()), torch.arange(MAP_SIDE)
    across, down = (ends[:, 2:].minimum(edges + 1) - ends[:, :2].maximum(edges)).clamp_min(0).unbind(1)
    covered = (down[:, :, None] * across[:, None]).flatten(1)
    weights = covered / covered.sum(1, keepdim=True)
    cover = weights.sum(0)[:, None]  # low in the corners, where its mean keeps one patch from making a peak
    maps = weights.T @ (assignments - assignments.mean(0)) / (cover + cover.mean())
    return (covered @ (maps - PEAK * maps.amax(0))).argmax(0)


def by_cell(model: SceneModel, branch: BranchEncoder, features: Features, terms: Tensor) -> Tensor:
    """A class activation map: the cells share a whole-image term evenly, but for how each differs from their mean."""
    name = owner, wanted = branch.sources[0]
    if cells_of(name) not in features or branch.settings.descriptor != "features" or branch.projection is not None:
        return terms.sum()[None]
    backbone, cells = model.encoder.networks[owner].backbone, features[cells_of(name)][0].float()
    if wanted.layer == backbone.last:
        cells = backbone.embed_cells(cells)
    slopes = _ratio(terms, features[name][0, 0].float())[-cells.shape[1] :]  # a class token, without cells, comes first
    return (terms.sum() + ((cells - cells.mean(0))[:, -len(slopes) :] * slopes).sum(1)) / len(cells)


def cells_of(name: Any) -> FeatureName:
    return name[0], name[1]._replace(region="cells", logits=False)


def _damped_ratio(terms: Tensor, raw: Tensor) -> Tensor:
    """terms / raw, except where patches nearly cancel in an entry, which would give them huge opposite shares."""
    floor = DAMPING * raw.abs().mean((-2, -1), keepdim=True)
    return _ratio(terms, raw) * (raw.abs() / floor.clamp_min(1e-30)).clamp_max(1)


def _ratio(terms: Tensor, raw: Tensor) -> Tensor:
    return torch.where(raw.abs() > 1e-20, terms.view_as(raw) / raw, 0)
