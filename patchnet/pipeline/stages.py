"""The stages of a fit, in order. Each ends in a checkpoint, and is skipped if the run has one."""

import copy
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from patchnet import checkpoint
from patchnet.errors import PatchNetError
from patchnet.nn.head import LinearHead
from patchnet.pipeline.session import Session
from patchnet.progress import log
from patchnet.report.pictures import Photographs
from patchnet.settings import Weak
from patchnet.tasks.closed_form import Coder, share
from patchnet.tasks.comparison import PROBE
from patchnet.tasks.head_fit import fit_head
from patchnet.tasks.patch_classifier import PatchClassifier
from patchnet.tasks.scene_classifier import SceneClassifier

PATCHNET_FILE = "patchnet.ckpt"


def weak_supervision(session: Session, module: PatchClassifier, path: Path, **changes: Any) -> None:
    """Stage 1, which is also all of `pretrain`."""
    if session.done("weak"):
        content = checkpoint.load(path, "patch")
        module.set_classes(content["patchnet"]["origin"]["classes"])
        checkpoint.restore(module, content["state_dict"])
        return
    with session.timed("weak"):
        torch.manual_seed(session.plan.seed)  # of the new classifier
        module.set_classes(session.data.classes or module.classes)
        module.note_files(session.datamodule)
        session.learn("weak", module, **changes)
        val, test = (
            None if x is None else module.scored(x.loader, session.runtime) for x in (session.val, session.test)
        )
    session.record("weak", module, path, val and val.figures(), test)


class SceneStages:
    """The three stages of one SceneClassifier.

    Drawn validation images are held out only while something needs images that were never trained on: a trained
    backbone's branch weights and temperature, or the choice of an epoch. The saved head is then solved with them too.
    """

    def __init__(self, session: Session, classifier: SceneClassifier, weak: Weak) -> None:
        self.session, self.classifier, self.model, self.weak = session, classifier, classifier.model, weak
        networks = classifier.model.encoder.networks
        self.main, self.weak_name = next(iter(networks)), weak.network or next(iter(networks))
        if self.weak_name not in networks.by_name:
            raise PatchNetError(f"weak.network is {weak.network!r}, but the networks are {', '.join(networks)}.")
        # The probe is of the backbone as it came.
        changes = weak.epochs and self.weak_name == self.main
        self.original = copy.deepcopy(networks[self.main]) if changes else networks[self.main]

    def run(self) -> dict[str, Any]:
        session, folder = self.session, self.session.folder
        if self.weak.epochs:
            backbone = self.model.encoder.networks[self.weak_name].backbone
            student = PatchClassifier(backbone, schedule=self.weak.schedule, patches=self.weak.patches)
            weak_supervision(session, student, folder.path / PATCHNET_FILE, max_epochs=self.weak.epochs, max_steps=-1)
            self.model.reassemble()
        tunes = session.trainers.train
        self.holds_out = tunes or self.classifier.saw_labels(session.data.classes)
        self.model.seen = session.digests
        final = folder.path / checkpoint.MODEL_FILE
        self.closed_form(folder.progress / "closed_form.ckpt" if tunes else final, last=not tunes)
        self.probe()
        if tunes:
            self.end_to_end(final)
        self.model.requires_grad_(False)
        session.compare()
        coder = self.classifier.coder(session.runtime, for_training=False)
        photographs = Photographs(session.data.test, self.model.classes, self.model, coder.features)
        return session.finish(photographs, len(self.model.head.weight))

    def closed_form(self, path: Path, last: bool) -> None:
        session = self.session
        if session.done("closed_form"):
            return self.model.restore(checkpoint.load(path, "scene"))
        folded = not self.holds_out and session.everything is not session.train
        train, val = (session.everything, None) if folded else (session.train, session.val)
        with session.timed("features"):
            coder = self.classifier.coder(session.runtime, for_training=False)
            coder.features.extract(train, val, session.test)
        with session.timed("closed_form"):
            unseen = self.classifier.fit_closed_form(coder, train, val, session.data.classes)
            figures = unseen.figures() if val is None else coder.scores(val, self.model.head)[0].figures()
            head = self._with_all_images(coder)
            test = None if session.test is None else coder.scores(session.test, head)[0]
        if last:
            self.model.head = head
        self.classifier.history = []
        figures["source"] = "left out of training" if val is None else "validation split"
        session.record("closed_form", self.classifier, path, figures, test)

    def probe(self) -> None:
        session = self.session
        if session.test is not None and PROBE not in session.folder.state.get("baselines", {}):
            comparison = replace(
                session.plan.baselines.comparison(self.classifier), networks={self.main: self.original}
            )
            with session.timed(PROBE):
                found = comparison.run(
                    [PROBE], session.runtime, session.everything, session.test, len(self.model.classes)
                )
            session.keep_baselines(found)

    def end_to_end(self, path: Path) -> None:
        session, classifier = self.session, self.classifier
        if session.done("end_to_end"):
            return self.model.restore(checkpoint.load(path, "scene"))
        if session.val is None:
            log.warning("There is no validation split to choose an epoch on, so the last one is kept.")
        with session.timed("end_to_end"):
            classifier.splits = session.train, session.val
            session.learn("end_to_end", classifier)
            coder, figures = classifier.coder(session.runtime, for_training=False), None
            coder.features.extract(session.train, session.val, session.test)
            if session.val is not None:
                figures = {**coder.scores(session.val, self.model.head)[0].figures(), "source": "validation split"}
            if classifier.finetune.head and classifier.finetune.refit_head:
                self.model.head = self._with_all_images(coder)
            test = None if session.test is None else coder.scores(session.test, self.model.head)[0]
        session.record("end_to_end", classifier, path, figures, test)

    def _with_all_images(self, coder: Coder) -> LinearHead:
        """The head solved again with the held-out images, under the same branch weights and temperature."""
        session = self.session
        if not self.holds_out or session.everything is session.train:
            return self.model.head
        head = copy.deepcopy(self.model.head)
        coder.features.extract(session.everything)
        fit_head(head, self.classifier.head_settings, coder.codes(session.everything), refit=True)
        share(head)
        return head
