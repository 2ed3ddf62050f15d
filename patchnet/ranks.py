"""Sums and gathers over the processes of a distributed run. With one process, each is the identity."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from patchnet.errors import PatchNetError

T = TypeVar("T")


def count() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def index() -> int:
    return dist.get_rank() if count() > 1 else 0


def is_first() -> bool:
    return index() == 0


def total(tensor: Tensor) -> Tensor:
    """The sum of every rank's `tensor`, written into it."""
    if count() > 1:
        tensor = tensor.contiguous()
        dist.all_reduce(tensor)
    return tensor


def gather(item: T) -> list[T]:
    """Every rank's `item`, in rank order. Tensors in it should be on the CPU."""
    items: list[Any] = [item] * count()
    if count() > 1:
        dist.all_gather_object(items, item)
    return items


def share(rows: Tensor) -> Tensor:
    """This rank's part of `rows`, without padding."""
    return rows[index() :: count()]


def interleaved(own: list[T]) -> list[T]:
    """The list of which each rank has its `share`."""
    shares = gather(own)
    return [shares[row % len(shares)][row // len(shares)] for row in range(sum(map(len, shares)))]


def in_order(rows: Tensor, values: Tensor) -> Tensor:
    """Every rank's `values` for its own sorted `rows`, joined in the order of the rows."""
    if count() == 1:
        return values
    parts = [part for part in gather((rows, values.cpu())) if len(part[0])]
    order = torch.cat([places for places, _ in parts]).argsort()
    return torch.cat([found for _, found in parts])[order].to(values.device)


def agree(module: torch.nn.Module) -> None:
    """Give every rank the first one's weights, which differ from its own by rounding at most."""
    if count() > 1:
        module.load_state_dict(from_first({key: value.cpu() for key, value in module.state_dict().items()}))


def from_first(item: T) -> T:
    """The first rank's `item`."""
    items = [item]
    if count() > 1:
        dist.broadcast_object_list(items)
    return items[0]


def on_first(action: Callable[[], T]) -> T:
    """Run `action` on the first rank alone. All ranks wait for it, and get its result or its error."""
    if count() == 1:
        return action()
    try:
        outcome = action() if is_first() else None
    except PatchNetError as error:
        raise from_first(error) from None
    shared: Any = from_first(outcome)
    if isinstance(shared, PatchNetError):
        raise shared
    return shared
