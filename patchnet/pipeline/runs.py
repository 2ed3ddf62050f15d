"""`fit`, `pretrain` and `test`: all that the commands of those names do."""

import copy
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningDataModule

from patchnet import checkpoint, recipes
from patchnet.callbacks.baselines import Baselines
from patchnet.errors import PatchNetError
from patchnet.pipeline.session import Plan, Run, Session
from patchnet.pipeline.stages import SceneStages, weak_supervision
from patchnet.pipeline.trainers import Trainers
from patchnet.report.pictures import Photographs
from patchnet.settings import Tracking, Weak, build, plain
from patchnet.tasks import loaders
from patchnet.tasks.features import Split
from patchnet.tasks.patch_classifier import PatchClassifier
from patchnet.tasks.scene_classifier import SceneClassifier

Settings = Mapping[str, Any] | None
Names = Baselines | Sequence[str] | None
Place = str | os.PathLike[str]


def fit(
    model: SceneClassifier | Place,
    datamodule: LightningDataModule,
    out: Place | None = None,
    *,
    resume: bool = False,
    trainer: Settings = None,
    weak: Weak | Settings = None,
    baselines: Names = None,
    wandb: Tracking | Settings | bool = None,
    save_minutes: float = 10,
    config: Settings = None,
) -> Run[SceneClassifier]:
    """Run the stages, score the model and its baselines, and write a run folder.

    Args:
        model: A classifier, which is fitted in place, or a recipe, whose stages and baselines then apply too.
        datamodule: Gives (images, labels).
        out: The run folder; by default a new one under runs/.
        resume: Continue the run if it exists.
        trainer: Arguments for each stage's Trainer. `max_epochs` are those of end-to-end training, by default none.
        weak: Weak supervision before the closed form.
        baselines: To fit beside the linear probe.
        wandb: Where and what to log; False for nothing.
        save_minutes: Between two checkpoints within an epoch.
        config: What to record as config.yaml, in place of the model's own settings. Its `name` names the run.
    """
    name = "scene"
    if not isinstance(model, SceneClassifier):
        name, recipe = Path(model).stem, recipes.load(model)
        trainer = {**recipe.get("trainer", {}), **(trainer or {})}
        weak = weak if isinstance(weak, Weak) else recipes.merged(recipe.get("weak", {}), weak or {})
        baselines = Baselines(**recipe["baselines"]) if baselines is None and "baselines" in recipe else baselines
        model = SceneClassifier.from_recipe(model)
    weak = build(Weak, weak)
    config = config or {"name": name, "model": model.settings(), "trainer": _scalars(trainer), "weak": weak}
    plan = _plan(out, resume, trainer, baselines, wandb, save_minutes, model.seed, config)
    plan.baselines.check(model)
    session = Session(model, datamodule, plan)
    stages = SceneStages(session, model, weak)
    if metrics := session.folder.finished():
        own = model.model.encoder.networks.by_name
        return Run(session.folder.path, SceneClassifier.load_from_checkpoint(session.folder.path, modules=own), metrics)
    with session.open():
        return Run(session.folder.path, model, stages.run())


def pretrain(
    model: PatchClassifier | Place,
    datamodule: LightningDataModule,
    out: Place | None = None,
    *,
    resume: bool = False,
    trainer: Settings = None,
    baselines: Names = None,
    wandb: Tracking | Settings | bool = None,
    save_minutes: float = 10,
    seed: int = 0,
    config: Settings = None,
) -> Run[PatchClassifier]:
    """Train a PatchNet under weak supervision, and write a run folder that serves as a backbone. See `fit`."""
    recipe = recipes.load(recipes.PRETRAIN if isinstance(model, PatchClassifier) else model)
    trainer = {**recipe.get("trainer", {}), **(trainer or {})}
    if not isinstance(model, PatchClassifier):
        torch.manual_seed(seed)
        model = PatchClassifier(**recipe.get("model", {}))
    config = config or {"name": recipes.PRETRAIN, "model": model.settings(), "trainer": _scalars(trainer), "seed": seed}
    session = Session(model, datamodule, _plan(out, resume, trainer, baselines, wandb, save_minutes, seed, config))
    if not session.trainers.train:
        raise PatchNetError("Pretraining needs trainer.max_epochs or trainer.max_steps above 0.")
    if metrics := session.folder.finished():
        found = PatchClassifier.load_from_checkpoint(session.folder.path, modules=model.backbone)
        return Run(session.folder.path, found, metrics)
    session.plan.baselines.check(model)
    with session.open():
        weak_supervision(session, model, session.folder.path / checkpoint.MODEL_FILE)
        session.compare()
        metrics = session.finish(Photographs(session.data.test, model.classes), model.backbone.width)
    return Run(session.folder.path, model, metrics)


def test(
    model: SceneClassifier | PatchClassifier,
    datamodule: LightningDataModule,
    *,
    trainer: Settings = None,
    baselines: Names = None,
) -> dict[str, Any]:
    """A fitted model's figures on the test split, as in metrics.json. Baselines are fitted to the training split."""
    trainers, chosen = Trainers(trainer), _baselines(baselines)
    chosen.check(model)
    if getattr(datamodule, "classes", None) == []:
        datamodule.classes = list(model.classes)  # type: ignore[attr-defined]
    trainers.prepare(datamodule, model)
    loader = loaders.one_loader(datamodule.test_dataloader())
    if loader is None:
        raise PatchNetError("There are no test images.")
    if loaders.class_names(datamodule, loader) not in (None, model.classes):
        raise PatchNetError("The data's classes are not the model's; give the DataModule `classes=model.classes`.")
    train = loaders.Splits.of(datamodule).train if chosen.names else None
    scored = model.scored(loader, trainers.runtime)
    found = (
        {} if train is None else chosen.evaluate(model, trainers.first, Split(train, "train"), Split(loader, "test"))
    )
    about = {"classes": len(model.classes), "repeats": getattr(datamodule, "repeats", 0)}
    return {**scored.figures(), **about, "baselines": {name: one.figures(scored) for name, one in found.items()}}


def _plan(
    out: Place | None,
    resume: bool,
    trainer: Settings,
    baselines: Names,
    wandb: Tracking | Settings | bool,
    save_minutes: float,
    seed: int,
    config: Mapping[str, Any],
) -> Plan:
    tracking = None if wandb is False else build(Tracking, None if wandb is True else wandb)
    rest = {key: value for key, value in plain(config).items() if key != "name"}
    return Plan(config["name"], out, resume, trainer, _baselines(baselines), tracking, save_minutes, seed, rest)


def _baselines(baselines: Names) -> Baselines:
    chosen = copy.copy(baselines) if isinstance(baselines, Baselines) else Baselines(baselines or ())
    chosen.at_end = False  # the run scores them itself, once, after all stages
    return chosen


def _scalars(options: Settings) -> dict[str, Any]:
    found = options.items() if isinstance(options, Mapping) else ()
    return {key: value for key, value in found if isinstance(value, str | int | float)}
