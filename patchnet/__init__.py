"""Scene recognition from bags of patches. Names load on first use, so a layer does not import Lightning."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from patchnet.errors import PatchNetError as PatchNetError
    from patchnet.grid import PatchGrid as PatchGrid
    from patchnet.nn.average import AveragePooling as AveragePooling
    from patchnet.nn.dirichlet import DirichletFisherVector as DirichletFisherVector
    from patchnet.nn.fisher import FisherVector as FisherVector
    from patchnet.nn.patchnet import Bag as Bag
    from patchnet.nn.patchnet import PatchNet as PatchNet
    from patchnet.nn.presence import PresenceCode as PresenceCode
    from patchnet.nn.projection import Projection as Projection
    from patchnet.nn.vlad import VLAD as VLAD
    from patchnet.nn.vsad import VSAD as VSAD
    from patchnet.pipeline.runs import fit as fit
    from patchnet.pipeline.runs import pretrain as pretrain
    from patchnet.pipeline.runs import test as test
    from patchnet.random_patches import RandomPatches as RandomPatches
    from patchnet.tasks.patch_classifier import PatchClassifier as PatchClassifier
    from patchnet.tasks.scene_classifier import SceneClassifier as SceneClassifier

__version__ = "0.2.0"

_HOMES = {
    "AveragePooling": "nn.average",
    "Bag": "nn.patchnet",
    "DirichletFisherVector": "nn.dirichlet",
    "FisherVector": "nn.fisher",
    "PatchClassifier": "tasks.patch_classifier",
    "PatchGrid": "grid",
    "PatchNet": "nn.patchnet",
    "PatchNetError": "errors",
    "PresenceCode": "nn.presence",
    "Projection": "nn.projection",
    "RandomPatches": "random_patches",
    "SceneClassifier": "tasks.scene_classifier",
    "VLAD": "nn.vlad",
    "VSAD": "nn.vsad",
    "fit": "pipeline.runs",
    "pretrain": "pipeline.runs",
    "test": "pipeline.runs",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'patchnet' has no attribute {name!r}")
    return getattr(import_module(f"patchnet.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
