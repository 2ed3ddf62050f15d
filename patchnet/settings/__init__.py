"""Every setting, as plain data. Wherever one is asked for, a dict will do. Nothing here imports torch."""

from patchnet.settings.checking import build, plain
from patchnet.settings.model import ENCODINGS, Branch, Grid, Head, Network
from patchnet.settings.run import Cache, Data, Layout, Tracking
from patchnet.settings.training import Finetune, Patches, Schedule, Weak

__all__ = [
    "ENCODINGS",
    "Branch",
    "Cache",
    "Data",
    "Finetune",
    "Grid",
    "Head",
    "Layout",
    "Network",
    "Patches",
    "Schedule",
    "Tracking",
    "Weak",
    "build",
    "plain",
]
