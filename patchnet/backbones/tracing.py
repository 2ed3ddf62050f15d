"""Finding a network's blocks by watching one pass."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

# What a network raises when it is called in a way that it does not take.
MISFITS = (RuntimeError, AssertionError, TypeError, ValueError, IndexError, AttributeError)


class Call(NamedTuple):
    module: nn.Module
    output: Any
    alone: bool  # whether it took no argument but its input; a rotary block takes the positions too


class _NoChain(Exception):
    pass


@contextmanager
def trying(model: nn.Module) -> Iterator[None]:
    """Eval mode without gradients, after which each part has its old mode."""
    modes = {module: module.training for module in model.modules()}
    try:
        model.eval()
        with torch.no_grad():
            yield
    finally:
        for module, mode in modes.items():
            module.training = mode


def trial_image(model: nn.Module, resolution: int) -> Tensor:
    like = next(model.parameters(), torch.zeros(()))
    return torch.rand(1, 3, resolution, resolution, generator=torch.Generator().manual_seed(0)).to(like)


def same(found: object, expected: object) -> bool:
    if not (isinstance(found, Tensor) and isinstance(expected, Tensor)) or found.shape != expected.shape:
        return False
    return bool((found - expected).norm() <= 1e-3 * expected.norm())


def calls_of(
    model: nn.Module, run: Callable[[Tensor], Any], image: Tensor, chained: bool = False
) -> tuple[list[Call], Any]:
    """The calls of `model`'s children, with each container opened once, and what `run` gives.

    If they must be `chained`, there are none unless each takes just the output of the one before.
    """
    calls: list[Call] = []

    def check(_: nn.Module, args: tuple[Any, ...]) -> None:
        if chained and (not args or args[0] is not (calls[-1].output if calls else image)):
            raise _NoChain

    def note(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None:
        calls.append(Call(module, output, all(x is None or x is False for x in (*args[1:], *kwargs.values()))))

    containers = (nn.Sequential, nn.ModuleList)
    parts = {part for child in model.children() for part in (child if isinstance(child, containers) else [child])}
    hooks = [part.register_forward_pre_hook(check) for part in parts]
    hooks += [part.register_forward_hook(note, with_kwargs=True) for part in parts]
    try:
        return calls, run(image)
    except _NoChain:
        return [], None
    finally:
        for hook in hooks:
            hook.remove()


def blocks_of(calls: list[Call]) -> list[list[nn.Module]]:
    """A block is a child with a matrix or a kernel, and the norms, activations and poolings after it."""
    blocks: list[list[nn.Module]] = []
    for module, *_ in calls:
        if not blocks or any(weight.ndim > 1 for weight in module.parameters()):
            blocks.append([])
        blocks[-1].append(module)
    return blocks


def works(run: Callable[[Tensor], object], x: Tensor) -> bool:
    with suppress(*MISFITS):
        return run(x) is not False
    return False


def reproduces(steps: list[nn.Module], x: Tensor, expected: object) -> bool:
    return bool(steps) and works(lambda x: same(nn.Sequential(*steps)(x), expected), x)
