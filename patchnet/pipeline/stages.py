"""The stages of a fit, in order. Each ends in a checkpoint, and is skipped if the run has one."""

import time
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from patchnet import checkpoint, files
from patchnet.data.plan import FitData
from patchnet.errors import PatchNetError
from patchnet.nn.encoder import CLASS_NAMES, WHOLE
from patchnet.nn.head import LinearHead
from patchnet.pipeline.session import Session
from patchnet.pipeline.state import Stage
from patchnet.pipeline.teacher import lessons_of, loaded
from patchnet.progress import log
from patchnet.report.pictures import Photographs
from patchnet.settings import Head, Weak
from patchnet.tasks.closed_form import ClosedForm
from patchnet.tasks.comparison import PROBE, Outcome, cost_of
from patchnet.tasks.end_to_end import trained_depths
from patchnet.tasks.metrics import Scored
from patchnet.tasks.patch_classifier import PatchClassifier
from patchnet.tasks.scene_classifier import SceneClassifier

CROSS_VALIDATED, HELD_OUT = "left out of training", "validation split"
PROBE_BRANCH = " probe"  # no branch of a model has this name


def weak_supervision(
    session: Session, module: PatchClassifier, path: Path, teacher: SceneClassifier | str | None, **changes: Any
) -> None:
    """Stage 1, which is also all of `pretrain`."""
    source, plan = session.data
    torch.manual_seed(session.options.seed)  # of the new classifier
    if "weak" in session.state.stages:
        module.restore(checkpoint.load(path, "patch"))
    else:
        if teacher is not None:
            module.learn_from(lessons_of(session, teacher), list(plan.classes), session.options.seed)
        module.set_classes(list(plan.classes))
        with session.timed("weak"):
            session.learn("weak", module, **changes)
            val, test = (
                module.scored(source, rows, session.runtime) if len(rows) else None
                for rows in (plan.training.tuned, plan.scored)
            )
        session.record("weak", Stage(val, HELD_OUT, test, module.history), module, path)
        module.lessons = None
    plan = plan if session.state.guesses is None else plan.labelled_by(session.state.guesses)
    session.data = FitData(source, plan.after_training())


class SceneStages:
    """The three stages of one SceneClassifier."""

    def __init__(self, session: Session, classifier: SceneClassifier, weak: Weak) -> None:
        self.session, self.classifier, self.model, self.weak = session, classifier, classifier.model, weak
        networks = classifier.model.encoder.networks
        self.student, self.trains = weak.network or next(iter(networks)), session.trainers.train
        if self.student not in networks:
            raise PatchNetError(f"weak.network is {weak.network!r}, but the networks are {', '.join(networks)}.")
        self.teacher = loaded(weak.teacher) if weak.epochs else None
        self.depths = trained_depths(self.model, classifier.finetune) if self.trains else {}

    def run(self) -> dict[str, Any]:
        session, folder, networks = self.session, self.session.folder, self.model.encoder.networks
        self.model.classes, self.model.calibrated = [], True
        if self.weak.epochs:
            if self.student == next(iter(networks)) and session.state.held_out is None:
                with session.timed(PROBE):  # it is of the network as it came
                    (closed := self._pass({PROBE_BRANCH: WHOLE})).encode(session.data.plan.training.fitted, 0)
                    self.probe(closed)
            schedule = replace(self.weak.schedule, prior=self.classifier.head_settings.prior)
            student = PatchClassifier(networks[self.student].backbone, schedule=schedule, patches=self.weak.patches)
            weak_supervision(
                session, student, folder.path / files.PATCHNET, self.teacher, max_epochs=self.weak.epochs, max_steps=-1
            )
            self.model.reassemble()
        self.closed_form(folder.progress / "start.ckpt" if self.trains else folder.path / files.MODEL)
        if self.trains:
            self.end_to_end(folder.path / files.MODEL)
        self.model.requires_grad_(False)
        session.compare()
        about = {"code_width": len(self.model.head.weight)}
        if any("megabytes" in (outcome.more or ()) for outcome in session.state.baselines.values()):
            about |= cost_of(self.classifier.to(session.runtime.device), session.runtime)
        return session.finish(Photographs(session.data, self._pass().stream, self.model), about)

    def closed_form(self, path: Path) -> None:
        """The probe shares the model's pass. Any training starts from a head without the validation images."""
        session, model, settings = self.session, self.model, self.classifier.head_settings
        if "closed_form" in session.state.stages:
            return model.restore(checkpoint.load(path, "scene"))
        plan, names, state = session.data.plan, list(model.encoder.branches), session.state
        roles, start = plan.closed_form(), plan.closed_form(hold_out=self.trains)
        with session.timed("closed_form"):
            texts = self.classifier.name_vectors(plan.classes)
            closed = self._pass({**model.encoder.branches, PROBE_BRANCH: WHOLE})
            closed.encode(start.fitted, self.classifier.seed)
            with session.timed("head"):
                fitted = closed.head(names, roles, settings, texts)
            is_same = len(start.fitted) == len(roles.fitted)
            model.head = fitted.head if is_same else closed.head(names, start, settings, texts).head
            (test,) = self.probe(closed, fitted.head)
        state.changes = model.encoder.changes()
        state.closed_head = {key: value.cpu() for key, value in fitted.head.state_dict().items()}
        new = ~plan.memorised[closed.rows]
        state.hold(closed.rows[new], fitted.held_out.subset(new))
        model.classes, model.seen = (
            list(plan.classes),
            self.classifier.trained_on.joined(session.data.seen(closed.rows)),
        )
        source = HELD_OUT if plan.val[roles.validated].all() else CROSS_VALIDATED
        session.record("closed_form", Stage(fitted.val, source, test), self.classifier, path)

    def probe(self, closed: ClosedForm, *heads: LinearHead) -> list[Scored | None]:
        """Fit the probe, unless that is done, and score it and these `heads` in one pass over the test images."""
        plan, state, start = self.session.data.plan, self.session.state, time.perf_counter()
        if is_new := state.held_out is None:
            fitted = closed.head([PROBE_BRANCH], plan.closed_form(), Head(prior=self.classifier.head_settings.prior))
            # Its scores stand in for those of images that another network trains on.
            seen = self.classifier.backbones[0].seen.recognises(*self.session.data.seen(closed.rows)[:2])
            state.hold(closed.rows[~seen], fitted.held_out.subset(~seen))
            heads, seconds = (*heads, fitted.head), time.perf_counter() - start
        closed.codes.clear()
        found: list[Any] = closed.scores(plan.scored, *heads) if len(plan.scored) else [None] * len(heads)
        if is_new and (scored := found.pop()) is not None:
            state.baselines[PROBE] = Outcome(scored, len(heads[-1].weight), seconds)
        return found

    def end_to_end(self, path: Path) -> None:
        session, classifier, plan = self.session, self.classifier, self.session.data.plan
        if "end_to_end" in session.state.stages:
            self.model.restore(checkpoint.load(path, "scene"))
        else:
            if not len(plan.training.tuned):
                log.warning("There is no validation split to choose an epoch on, so the last one is kept.")
            with session.timed("end_to_end"):
                session.learn("end_to_end", classifier)
                test = session.state.stages["closed_form"].test
                if not classifier.kept_epoch:
                    self.model.head.load_state_dict(session.state.closed_head)
                else:
                    test = self._complete()
            stage = Stage(classifier.val_scores, HELD_OUT, test, classifier.history, classifier.kept_epoch)
            session.record("end_to_end", stage, classifier, path)
        if session.state.stages["end_to_end"].kept_epoch and (
            classifier.finetune.assignments or any(self.depths.values())
        ):
            session.data = session.data.after_training()

    @torch.no_grad()
    def _complete(self) -> Scored | None:
        """Bring the rest of a trained head up to date, and score it on the test images."""
        session, head, plan = self.session, self.model.head, self.session.data.plan
        start = checkpoint.load(session.folder.progress / "start.ckpt", "scene")["state_dict"]
        for name in ("weight", "bias") if head.bias.requires_grad else ():
            # What the drawn validation images add to the closed form, they add to the trained head.
            getattr(head, name).add_((session.state.closed_head[name] - start[f"model.head.{name}"]).to(head.bias))
        first = (branches := self.model.encoder.branches)[head.first]
        if self.depths.get(first.sources[0][0]) or any(weight.requires_grad for weight in first.parameters()):
            (closed := self._pass({k: branches[k] for k in branches if k in (head.first, CLASS_NAMES)})).encode(None, 0)
            roles, texts = plan.after_training().closed_form(hold_out=True), self.classifier.name_vectors(plan.classes)
            closed.fit_familiarity(head, roles, texts)
        return self._pass().scores(plan.scored, head)[0] if len(plan.scored) else None

    def _pass(self, branches: Mapping[str, Any] | None = None) -> ClosedForm:
        encoder = self.classifier.to(self.session.runtime.device).model.encoder
        encoder = encoder if branches is None else encoder.with_branches(branches)
        return ClosedForm(encoder, self.session.data, self.classifier.cache, self.session.runtime, self.depths)
