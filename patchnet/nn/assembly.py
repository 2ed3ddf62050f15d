"""From what a user writes for `networks`, `branches` and `grid` to an Encoder."""

import os
from collections.abc import Mapping
from typing import Any

from torch import nn

from patchnet import recipes
from patchnet.catalogue import baseline_branches
from patchnet.errors import PatchNetError
from patchnet.grid import PatchGrid
from patchnet.nn.branch import classifiers
from patchnet.nn.encoder import Encoder
from patchnet.nn.patchnet import PatchNet
from patchnet.settings import Branch, Network, build

OneNetwork = str | os.PathLike[str] | nn.Module | Network
Networks = OneNetwork | Mapping[str, OneNetwork | Mapping[str, Any] | None] | None


def assemble(networks: Networks | Encoder, branches: Mapping[str, Any] | str | None, grid: Any) -> Encoder:
    """A network or branch that is None is left out, which lets a flag remove one from a recipe."""
    if isinstance(networks, Encoder):
        return networks
    if networks is None:
        default = recipes.load("default")["model"]
        networks, branches, grid = default["networks"], branches or default["branches"], grid or default["grid"]
    named = networks if isinstance(networks, Mapping) else {"main": networks}
    built = {name: patchnet_of(network) for name, network in named.items() if network is not None}
    if not built:
        raise PatchNetError("A model needs at least one network.")
    grid = build(PatchGrid, grid)
    if branches is None:
        branches = "vsad+probe" if classifiers(built) else "fv+probe"
    if isinstance(branches, str):
        branches = baseline_branches(branches, list(built), classifiers(built), grid.sizes)
    return Encoder(
        built, {name: build(Branch, branch) for name, branch in branches.items() if branch is not None}, grid
    )


def patchnet_of(network: OneNetwork | Mapping[str, Any]) -> PatchNet:
    if isinstance(network, PatchNet):
        return network
    if isinstance(network, Network | Mapping):
        return PatchNet(**vars(build(Network, network)))
    return PatchNet(network)
