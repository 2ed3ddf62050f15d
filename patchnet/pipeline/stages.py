"""The stages of a fit, in order. Each ends in a checkpoint, and is skipped if the run has one."""

import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from patchnet import checkpoint, files
from patchnet.callbacks.baselines import WHOLE
from patchnet.errors import PatchNetError
from patchnet.images.twins import Seen
from patchnet.pipeline.session import Session
from patchnet.pipeline.state import Stage
from patchnet.progress import log
from patchnet.report.pictures import Photographs
from patchnet.settings import Head, Weak
from patchnet.tasks.closed_form import ClosedForm
from patchnet.tasks.comparison import PROBE, Outcome
from patchnet.tasks.end_to_end import trained_depths
from patchnet.tasks.patch_classifier import PatchClassifier
from patchnet.tasks.scene_classifier import SceneClassifier

CROSS_VALIDATED, HELD_OUT = "left out of training", "validation split"
PROBE_BRANCH = " probe"  # no branch of a model has this name


def weak_supervision(session: Session, module: PatchClassifier, path: Path, **changes: Any) -> None:
    """Stage 1, which is also all of `pretrain`."""
    source, plan = session.data
    torch.manual_seed(session.options.seed)  # of the new classifier
    module.set_classes(list(plan.classes))
    if "weak" in session.state.stages:
        content = checkpoint.load(path, "patch")
        checkpoint.restore(module, content["state_dict"])
        module.backbone.seen = Seen(**content["patchnet"]["seen"])
    else:
        with session.timed("weak"):
            session.learn("weak", module, **changes)
            val, test = (
                module.scored(source, rows, session.runtime) if len(rows) else None
                for rows in (plan.training.tuned, plan.scored)
            )
        session.record("weak", Stage(val, HELD_OUT, test, module.history), module, path)
    session.data = session.data.after_training()


class SceneStages:
    """The three stages of one SceneClassifier."""

    def __init__(self, session: Session, classifier: SceneClassifier, weak: Weak) -> None:
        self.session, self.classifier, self.model, self.weak = session, classifier, classifier.model, weak
        networks = classifier.model.encoder.networks
        self.student, self.trains = weak.network or next(iter(networks)), session.trainers.train
        if self.student not in networks:
            raise PatchNetError(f"weak.network is {weak.network!r}, but the networks are {', '.join(networks)}.")
        self.depths = trained_depths(self.model, classifier.finetune) if self.trains else {}

    def run(self) -> dict[str, Any]:
        session, folder, networks = self.session, self.session.folder, self.model.encoder.networks
        self.model.classes = []
        if self.weak.epochs:
            if self.student == next(iter(networks)):  # the probe is of the network as it came
                session.compare([PROBE], PROBE)
            schedule = replace(self.weak.schedule, prior=self.classifier.head_settings.prior)
            student = PatchClassifier(networks[self.student].backbone, schedule=schedule, patches=self.weak.patches)
            weak_supervision(session, student, folder.path / files.PATCHNET, max_epochs=self.weak.epochs, max_steps=-1)
            self.model.reassemble()
        self.closed_form(folder.progress / "start.ckpt" if self.trains else folder.path / files.MODEL)
        if self.trains:
            self.end_to_end(folder.path / files.MODEL)
        self.model.requires_grad_(False)
        session.compare(session.options.baselines.names)
        return session.finish(Photographs(session.data, self._pass().stream, self.model), len(self.model.head.weight))

    def closed_form(self, path: Path) -> None:
        """The probe shares the model's pass. Any training starts from a head without the validation images."""
        session, model, settings = self.session, self.model, self.classifier.head_settings
        if "closed_form" in session.state.stages:
            return model.restore(checkpoint.load(path, "scene"))
        plan, names, state = session.data.plan, list(model.encoder.branches), session.state
        roles, start = plan.closed_form(), plan.closed_form(hold_out=self.trains)
        probes = [PROBE_BRANCH] if len(plan.scored) and PROBE not in state.baselines else []
        with session.timed("closed_form"):
            closed = self._pass(**dict.fromkeys(probes, WHOLE))
            closed.encode(start.fitted, self.classifier.seed)
            with session.timed("head"):
                fitted = closed.head(names, roles, settings)
            began = time.perf_counter()
            heads = [fitted.head, *(closed.head([name], roles, Head(prior=settings.prior)).head for name in probes)]
            probe_seconds = time.perf_counter() - began
            model.head = (
                fitted.head if len(start.fitted) == len(roles.fitted) else closed.head(names, start, settings).head
            )
            closed.codes.clear()
            test, *others = closed.scores(plan.scored, *heads) if len(plan.scored) else [None]
        if probes and others[0] is not None:
            state.baselines[PROBE] = Outcome(others[0], len(heads[1].weight), probe_seconds)
        state.held_out, state.closed_head = fitted.held_out, {k: v.cpu() for k, v in fitted.head.state_dict().items()}
        model.classes, model.seen = (
            list(plan.classes),
            self.classifier.trained_on.joined(session.data.seen(closed.rows)),
        )
        source = HELD_OUT if plan.val[roles.validated].all() else CROSS_VALIDATED
        session.record("closed_form", Stage(fitted.val, source, test), self.classifier, path)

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
                elif test is not None:
                    (test,) = self._pass().scores(plan.scored, self.model.head)
            stage = Stage(classifier.val_scores, HELD_OUT, test, classifier.history, classifier.kept_epoch)
            session.record("end_to_end", stage, classifier, path)
        if session.state.stages["end_to_end"].kept_epoch and (
            classifier.finetune.assignments or any(self.depths.values())
        ):
            session.data = session.data.after_training()

    def _pass(self, **more: Any) -> ClosedForm:
        encoder = self.model.encoder.with_branches({**self.model.encoder.branches, **more})
        self.classifier.to(self.session.runtime.device)
        return ClosedForm(encoder, self.session.data, self.classifier.cache, self.session.runtime, self.depths)
