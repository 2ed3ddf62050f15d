"""From what a user writes for `networks`, `branches` and `grid` to an Encoder."""

import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from torch import nn

from patchnet import recipes
from patchnet.catalogue import baseline_branches
from patchnet.errors import PatchNetError
from patchnet.grid import PatchGrid
from patchnet.nn.branch import classifiers, roles
from patchnet.nn.encoder import CLASS_NAMES, WHOLE, Encoder
from patchnet.nn.patchnet import PatchNet
from patchnet.settings import Branch, Cache, Network, build
from patchnet.words import Words

OneNetwork = str | os.PathLike[str] | nn.Module | Network
Networks = OneNetwork | Mapping[str, OneNetwork | Mapping[str, Any] | None] | None


def assemble(
    networks: Networks | Encoder,
    branches: Mapping[str, Any] | str | None,
    grid: Any,
    words: Words,
    names: bool,
    cache: Cache,
) -> Encoder:
    """A network or branch that is None is left out, which lets a flag remove one from a recipe.

    With `names`, the first image-text network also gets the branch that the class names are compared with.
    """
    if isinstance(networks, Encoder):
        return networks
    if networks is None:
        default = recipes.load("default")["model"]
        networks, branches, grid = default["networks"], branches or default["branches"], grid or default["grid"]
    named = networks if isinstance(networks, Mapping) else {"main": networks}
    built = {name: _patchnet(network, words, cache) for name, network in named.items() if network is not None}
    if not built:
        raise PatchNetError("A model needs at least one network.")
    grid, reader = build(PatchGrid, grid), roles(built).get("words")
    if words is not None and not reader:
        raise PatchNetError("`words` needs an image-text network, such as that of the default recipe.")
    if branches is None:
        branches = "vsad+probe" if classifiers(built) else "fv+probe"
    if isinstance(branches, str):  # a baseline is just what its name says
        branches, names = baseline_branches(branches, roles(built), grid.sizes), False
    found = {name: build(Branch, one) for name, one in branches.items() if one is not None and name != CLASS_NAMES}
    if names and reader:
        found[CLASS_NAMES] = replace(WHOLE, network=reader)
    return Encoder(built, found, grid)


def _patchnet(network: OneNetwork | Mapping[str, Any], words: Words, cache: Cache) -> PatchNet:
    if isinstance(network, PatchNet) and words is None:
        return network
    if isinstance(network, PatchNet):
        return PatchNet(**{**vars(network.settings), "backbone": network.backbone}, words=words, cache=cache)
    settings = vars(build(Network, network)) if isinstance(network, Network | Mapping) else {"backbone": network}
    return PatchNet(**settings, words=words, cache=cache)
