"""A simulated accelerator. Its tensors hold their numbers on the CPU, but say that they are elsewhere.

As on CUDA, an operation on tensors of both devices fails. Each copy between them is counted, and so is each operation
that would make the host wait for the device.
"""

from collections import Counter

import torch
from lightning.pytorch.accelerators import CPUAccelerator
from lightning.pytorch.strategies import SingleDeviceStrategy
from torch import Tensor
from torch.utils._pytree import tree_leaves

DEVICE = torch.device("meta")
READS = {"item", "tolist", "__bool__", "__int__", "__float__", "__index__", "__format__", "equal", "allclose"}
SIZED_BY_VALUES = {"nonzero", "unique", "bincount", "masked_select", "linalg_solve", "linalg_cholesky"}
MIXING = {"_has_compatible_shallow_copy_type", "view_as", "expand_as", "__set__", "__deepcopy__"}


def is_there(x):
    return isinstance(x, Tensor) and getattr(x.untyped_storage(), "simulated", False)


def put_there(value):
    for x in tree_leaves(value):
        if isinstance(x, Tensor):
            x.untyped_storage().simulated = True
    return value


class Accelerator(CPUAccelerator):
    def setup_device(self, device):
        pass


def options():
    """For a Trainer."""
    return {"accelerator": "auto", "strategy": SingleDeviceStrategy(DEVICE, Accelerator()), "precision": 32}


class SecondDevice(torch.overrides.TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), func.__name__
        if name == "__get__":
            found, attribute = func(*args), func.__self__.__name__
            if not is_there(args[0]):
                return found
            return (
                {"device": DEVICE, "is_cpu": False}[attribute]
                if attribute in ("device", "is_cpu")
                else put_there(found)
            )
        if name in ("to", "cpu"):
            return self.moved(args[0], args[1:] if name == "to" else ["cpu"], kwargs)
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
        there = any(map(is_there, tensors))
        if kwargs.get("device") is not None:
            there, kwargs["device"] = torch.device(kwargs["device"]) == DEVICE, "cpu"
        if there and name in ("tensor", "as_tensor", "new_tensor") and not is_there(args[-1]):
            self.counts.update(["to the device", "waits"])
        elif name == "copy_":
            self.copied(is_there(args[1]), there := is_there(args[0]), kwargs.get("non_blocking"))
        elif there:
            self.check(name, args, tensors)
        result = func(*args, **kwargs)
        return put_there(result) if there and name not in MIXING else result

    def check(self, name, args, tensors):
        here = [x for x in tensors if x.ndim and not is_there(x)]
        if (
            name in ("__getitem__", "__setitem__")
            and is_there(args[0])
            and not any(x is args[-1] for x in here[: len(args) - 2])
        ):
            self.counts["waits"] += bool(here) or any(x.dtype == torch.bool for x in tensors[1:])
        elif name == "numpy" or (here and name not in MIXING and not name.startswith("_fused")):
            raise RuntimeError(f"{name} got tensors on two devices")
        self.counts["waits"] += name in READS | SIZED_BY_VALUES

    def moved(self, x, args, kwargs):
        given = [*args, *kwargs.values()]
        likes = [one for one in given if isinstance(one, Tensor)]
        places = [torch.device(one) == DEVICE for one in given if isinstance(one, str | torch.device)]
        there = [*places, *map(is_there, likes), is_there(x)][0]
        dtype = [*(one for one in given if isinstance(one, torch.dtype)), *(one.dtype for one in likes), x.dtype][0]
        self.copied(is_there(x), there, kwargs.get("non_blocking"))
        result = x.to(dtype, copy=there != is_there(x) or kwargs.get("copy", False))
        return put_there(result) if there else result

    def copied(self, source, target, non_blocking):
        if source != target:
            self.counts["to the device" if target else "to the host"] += 1
            self.counts["waits"] += not non_blocking
