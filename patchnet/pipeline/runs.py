"""`fit`, `pretrain` and `test`: all that the commands of those names do."""

import copy
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningDataModule

from patchnet import files, recipes
from patchnet.callbacks.baselines import Baselines
from patchnet.data import loaders
from patchnet.data.plan import Plan
from patchnet.data.protocols import SceneData
from patchnet.errors import PatchNetError
from patchnet.pipeline.run_folder import RunFolder
from patchnet.pipeline.session import Options, Run, Session
from patchnet.pipeline.stages import SceneStages, weak_supervision
from patchnet.pipeline.teacher import Teacher, loaded
from patchnet.pipeline.trainers import Trainers
from patchnet.report.pictures import Photographs
from patchnet.report.run_page import write_report
from patchnet.settings import Tracking, Weak, build, plain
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
        name, recipe = Path(model).stem, recipes.of_fit(model)
        trainer = {**recipe.get("trainer", {}), **(trainer or {})}
        weak = weak if isinstance(weak, Weak) else recipes.merged(recipe.get("weak", {}), weak or {})
        baselines = Baselines(**recipe["baselines"]) if baselines is None and "baselines" in recipe else baselines
        model = SceneClassifier.from_recipe(model)
    weak = build(Weak, weak)
    config = config or {"name": name, "model": model.settings(), "trainer": _scalars(trainer), "weak": weak}
    options = _options(out, resume, trainer, baselines, wandb, save_minutes, model.seed, config)
    options.baselines.check(model)
    session = Session(model, datamodule, options)
    stages = SceneStages(session, model, weak)
    with session.open(stages.teacher is not None) as metrics:
        if metrics:
            model = SceneClassifier.load_from_checkpoint(session.folder.path, modules=model.model.encoder.networks)
        return Run(session.folder.path, model, metrics or stages.run())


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
    teacher: Teacher = None,
) -> Run[PatchClassifier]:
    """Train a PatchNet under weak supervision, and write a run folder that serves as a backbone. See `fit`.

    A `teacher` labels each patch: a fitted model, its run, or a recipe to fit first.
    """
    recipe = recipes.load(recipes.PRETRAIN if isinstance(model, PatchClassifier) else model)
    trainer = {**recipe.get("trainer", {}), **(trainer or {})}
    if not isinstance(model, PatchClassifier):
        torch.manual_seed(seed)
        model = PatchClassifier(**recipe.get("model", {}))
    model.take_patches(datamodule)
    config = config or {"name": recipes.PRETRAIN, "model": model.settings(), "trainer": _scalars(trainer), "seed": seed}
    if isinstance(teacher, str | os.PathLike):
        config = {**config, "teacher": os.fspath(teacher)}
    session = Session(model, datamodule, _options(out, resume, trainer, baselines, wandb, save_minutes, seed, config))
    if not session.trainers.train:
        raise PatchNetError("Pretraining needs trainer.max_epochs or trainer.max_steps above 0.")
    session.options.baselines.check(model)
    teacher = loaded(teacher)
    with session.open(teacher is not None) as metrics:
        path = session.folder.path
        if metrics:
            return Run(path, PatchClassifier.load_from_checkpoint(path, modules=model.backbone), metrics)
        weak_supervision(session, model, path / files.MODEL, teacher)
        session.compare()
        return Run(path, model, session.finish(Photographs(session.data), {"code_width": model.backbone.width}))


def test(
    model: SceneClassifier | PatchClassifier,
    datamodule: LightningDataModule,
    *,
    trainer: Settings = None,
    baselines: Names = None,
) -> dict[str, Any]:
    """A fitted model's figures, as in metrics.json, on the test images that are new to it.

    Baselines are fitted to the training split.
    """
    trainers, chosen = Trainers(trainer), _baselines(baselines)
    chosen.check(model)
    seen = model.model.seen if isinstance(model, SceneClassifier) else model.trained_on
    trainers.prepare(datamodule, model, seen)
    is_ours = isinstance(datamodule, SceneData)
    splits = loaders.loaders_of(datamodule, loaders.SPLITS if chosen.names or is_ours else ("test",))
    data = model.planned(splits, datamodule, trainers.runtime) if "test" in splits else None
    rows = () if data is None else Plan.of(data.source, model.classes, seen).scored
    left_out = getattr(datamodule, "left_out", 0) + (0 if data is None else int(data.plan.test.sum()) - len(rows))
    if data is None or not isinstance(rows, torch.Tensor) or not len(rows):
        seen_all = f"The model has seen all {left_out} images, or their twins; test it on other photographs."
        raise PatchNetError(seen_all if left_out else "There are no test images.")
    scored = model.scored(data.source, rows, trainers.runtime)
    found = chosen.evaluate(model, trainers.first, data, rows, chosen.names)
    return {
        **scored.figures(),
        "per_class": scored.by_class(model.classes),
        "classes": len(model.classes),
        "repeats": int(data.plan.repeated[rows].sum()),
        "left_out": left_out,
        "calibrated": not isinstance(model, SceneClassifier) or model.model.calibrated,
        "baselines": {name: outcome.figures(scored) for name, outcome in found.items()},
    }


def save_unfitted(model: SceneClassifier, folder: RunFolder) -> Run[SceneClassifier]:
    """The run folder of a model from class names alone."""
    metrics = {"classes": len(model.classes), "calibrated": False, "stages": {}, "baselines": {}, "val": {}}
    try:
        if not folder.claim("names"):
            model.save(folder.path / files.MODEL)
            write_report(folder.path / files.REPORT, metrics, model.classes)
            folder.finish(metrics)
    finally:
        folder.release(abandon=False)
    return Run(folder.path, model, metrics)


def _options(
    out: Place | None,
    resume: bool,
    trainer: Settings,
    baselines: Names,
    wandb: Tracking | Settings | bool,
    save_minutes: float,
    seed: int,
    config: Mapping[str, Any],
) -> Options:
    tracking = None if wandb is False else build(Tracking, None if wandb is True else wandb)
    rest = {key: value for key, value in plain(config).items() if key != "name"}
    return Options(config["name"], out, resume, trainer, _baselines(baselines), tracking, save_minutes, seed, rest)


def _baselines(baselines: Names) -> Baselines:
    chosen = copy.copy(baselines) if isinstance(baselines, Baselines) else Baselines(baselines or ())
    chosen.at_end = False  # the run scores them itself, once, after all stages
    return chosen


def _scalars(options: Settings) -> dict[str, Any]:
    found = options.items() if isinstance(options, Mapping) else ()
    return {key: value for key, value in found if isinstance(value, str | int | float)}
