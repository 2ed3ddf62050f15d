"""Named networks and branches on one grid: images to codes, with every pass of a network run once."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import TypeVar

from torch import Tensor, nn

from patchnet.errors import PatchNetError, some
from patchnet.grid import PatchGrid
from patchnet.nn.branch import BranchEncoder
from patchnet.nn.patchnet import Feature, LayerOutput, PatchNet, square
from patchnet.ops import Backend
from patchnet.settings import Branch

M = TypeVar("M", bound=nn.Module)

FeatureName = tuple[str, Feature]  # a network's name, and one of its features
Features = dict[FeatureName, Tensor]
IMAGES: FeatureName = ("", LayerOutput(0, False, -1))  # the images themselves, for a network that has nothing frozen
WHOLE = Branch("average", region="whole", root=False)
CLASS_NAMES = "class names"  # the branch whose part of the head is the names' text vectors


class Named(nn.Module, Mapping[str, M]):
    """Modules by name. Unlike a ModuleDict it takes any name, and keeps the modules' type."""

    __hash__, __eq__ = nn.Module.__hash__, nn.Module.__eq__

    def __init__(self, modules: Mapping[str, M]) -> None:
        super().__init__()
        self._by_name = dict(modules)
        for index, module in enumerate(modules.values()):
            self.add_module(str(index), module)

    def __getitem__(self, name: str) -> M:
        return self._by_name[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._by_name)

    def __len__(self) -> int:
        return len(self._by_name)


class Encoder(nn.Module):
    """Images (B, 3, H, W), or their `frozen_features`, to each branch's code.

    Images are squashed to `image_size`: by default the grid's, or a network's resolution where that is higher.
    """

    def __init__(
        self,
        networks: Mapping[str, PatchNet],
        branches: Mapping[str, Branch | BranchEncoder],
        grid: PatchGrid,
        image_size: int | None = None,
    ) -> None:
        super().__init__()
        if not networks or not branches:
            raise PatchNetError("A model needs at least one network and one branch.")
        self.grid, self.networks = grid, Named(networks)
        self.image_size = image_size or max(grid.image_size, *(net.resolution(grid) for net in networks.values()))
        self.branches = Named(
            {name: BranchEncoder(b, networks, grid) if isinstance(b, Branch) else b for name, b in branches.items()}
        )
        self.inputs = list(dict.fromkeys(name for branch in self.branches.values() for name in branch.sources))

    @property
    def widths(self) -> dict[str, int]:
        return {name: branch.aggregation.code_width for name, branch in self.branches.items()}

    def changes(self) -> list[str]:
        """A sentence for each way in which branches depart from their settings."""
        found = defaultdict(list)
        for name, branch in self.branches.items():
            found[branch.change].append(name)
        places = {change: f"{len(names)} branches" if names[2:] else some(names) for change, names in found.items()}
        return [f"In {place}, {change}." for change, place in places.items() if change]

    def with_branches(self, branches: Mapping[str, Branch | BranchEncoder]) -> "Encoder":
        """Another encoder on the same networks."""
        other = Encoder(self.networks, branches, self.grid, self.image_size).eval()
        other.use_backend(next(iter(self.branches.values())).aggregation.backend)
        return other

    def use_backend(self, backend: Backend) -> None:
        for branch in self.branches.values():
            branch.aggregation.backend = backend

    def frozen_features(self, depths: Mapping[str, int]) -> list[FeatureName]:
        """What the codes can be computed from, and what stays the same while these many last layers train."""
        found: list[FeatureName] = []
        for name, wanted in self.inputs:
            frozen = self.networks[name].frozen(wanted, self.grid, depths.get(name, 0))
            found += [IMAGES] if frozen is None else [(name, feature) for feature in frozen]
        return list(dict.fromkeys(found))

    def compute(self, batch: Tensor | Features, wanted: Iterable[FeatureName] | None = None) -> Features:
        """The `wanted` features, by default the branches' inputs."""
        known = {IMAGES: square(batch, self.image_size)} if isinstance(batch, Tensor) else batch
        wanted = list(self.inputs if wanted is None else wanted)
        found = {IMAGES: known[IMAGES]} if IMAGES in wanted else {}
        for name, network in self.networks.items():
            own = {feature: tensor for (owner, feature), tensor in known.items() if owner == name}
            computed = network.compute([f for owner, f in wanted if owner == name], self.grid, known.get(IMAGES), own)
            found.update({(name, feature): tensor for feature, tensor in computed.items()})
        return found

    def forward(self, batch: Tensor | Features) -> dict[str, Tensor]:
        features = self.compute(batch)
        return {name: branch(features) for name, branch in self.branches.items()}
