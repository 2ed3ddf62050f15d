"""Named networks and branches on one grid: images to codes, with every pass of a network run once."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Generic, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from patchnet.errors import PatchNetError
from patchnet.grid import PatchGrid
from patchnet.nn.branch import BranchEncoder, Tap
from patchnet.nn.patchnet import PatchNet, Reading, View, square
from patchnet.settings import Branch

M = TypeVar("M", bound=nn.Module)


class Entry(NamedTuple):
    """A frozen tensor that the codes can be computed from: one block's output in one pass of one network."""

    network: str
    view: View
    block: int


PIXELS = Entry("", View(0), -1)  # the image itself, for networks with nothing to cache
Frozen = dict[Entry, Tensor]


class Named(nn.Module, Generic[M]):
    """Modules by name. Unlike a ModuleDict it takes any name, and keeps the modules' type."""

    def __init__(self, modules: Mapping[str, M]) -> None:
        super().__init__()
        self.by_name = dict(modules)
        for index, module in enumerate(modules.values()):
            self.add_module(str(index), module)

    def __getitem__(self, name: str) -> M:
        return self.by_name[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.by_name)

    def items(self) -> Iterable[tuple[str, M]]:
        return self.by_name.items()

    def values(self) -> Iterable[M]:
        return self.by_name.values()


class Encoder(nn.Module):
    """Images (B, 3, H, W), or their cached `entries`, to each branch's code.

    `trainable` maps a network to how many of its last blocks may change; the entries stop before those.
    """

    def __init__(self, networks: Mapping[str, PatchNet], branches: Mapping[str, Branch], grid: PatchGrid) -> None:
        super().__init__()
        if not networks or not branches:
            raise PatchNetError("A model needs at least one network and one branch.")
        self.grid = grid
        self.networks = Named(networks)
        with torch.random.fork_rng(devices=[]):
            self.branches = Named({name: BranchEncoder(branch, networks, grid) for name, branch in branches.items()})
        self.trainable: dict[str, int] = {}
        self.taps = list(dict.fromkeys(tap for branch in self.branches.values() for tap in branch.taps))

    @property
    def widths(self) -> dict[str, int]:
        return {name: branch.aggregation.code_width for name, branch in self.branches.items()}

    def entries(self) -> list[Entry]:
        """What to cache, deepest blocks first."""
        found = set()
        for name, source in self.taps:
            network = self.networks[name]
            last_frozen = network.last - self.trainable.get(name, 0)
            for _, view in network.views(self.grid, source):
                block = min(source.block, last_frozen)
                found.add(PIXELS if block < 0 or (view.crop and block < source.block) else Entry(name, view, block))
        return sorted(found, key=lambda entry: (-entry.block, entry))

    def extract(self, images: Tensor, entries: list[Entry]) -> Frozen:
        images = square(images, self.grid)
        readings = {
            name: Reading(network, self.grid, images, None, tuple({e.block for e in entries if e.network == name}))
            for name, network in self.networks.items()
        }
        return {e: images if e == PIXELS else readings[e.network].output(e.view, e.block) for e in entries}

    def read(self, batch: Tensor | Frozen, taps: Iterable[Tap] | None = None) -> dict[Tap, Tensor]:
        """The descriptors or logits (B, n, D) of each tap."""
        frozen = {PIXELS: square(batch, self.grid)} if isinstance(batch, Tensor) else batch
        readings = {}
        for name, network in self.networks.items():
            known = {(entry.view, entry.block): tensor for entry, tensor in frozen.items() if entry.network == name}
            keep = tuple(tap.source.block for tap in self.taps if tap.network == name)
            readings[name] = Reading(network, self.grid, frozen.get(PIXELS), known, keep)
        return {tap: readings[tap.network].read(tap.source) for tap in (self.taps if taps is None else taps)}

    def forward(self, batch: Tensor | Frozen) -> dict[str, Tensor]:
        read = self.read(batch)
        return {name: branch(*(read[tap] for tap in branch.taps)) for name, branch in self.branches.items()}
