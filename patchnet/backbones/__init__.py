"""Networks from timm, from a checkpoint or of a user's own, behind one small interface."""

from patchnet.backbones.base import Backbone, Origin
from patchnet.backbones.loading import load_backbone, rebuild_backbone

__all__ = ["Backbone", "Origin", "load_backbone", "rebuild_backbone"]
