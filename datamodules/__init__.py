"""Labelled photographs on disk, as LightningDataModules."""

from datamodules.dense import DensePatchDataModule
from datamodules.random_patch import RandomPatchDataModule

__all__ = ["DensePatchDataModule", "RandomPatchDataModule"]
