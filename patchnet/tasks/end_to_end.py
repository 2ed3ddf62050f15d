"""Stage 3: which parts train, the loss, and the choice of the best epoch."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from patchnet.errors import PatchNetError
from patchnet.nn.encoder import Frozen, Named
from patchnet.nn.model import SceneModel
from patchnet.settings import Finetune, Head
from patchnet.tasks.bank import Bank
from patchnet.tasks.closed_form import Coder, share
from patchnet.tasks.features import Split
from patchnet.tasks.head_fit import calibrate_on, fit_head
from patchnet.tasks.metrics import Figures

PATCH_HEAD_RATE = 1e-2


def trainable_blocks(model: SceneModel, settings: Finetune) -> dict[str, int]:
    """How many of each network's last blocks will train."""
    networks = model.encoder.networks.items() if settings.backbone else ()
    return {name: min(network.settings.depth, network.backbone.depth) for name, network in networks}


def parts(model: SceneModel) -> dict[str, list[nn.Parameter]]:
    """The weights of each part that `Finetune` has a rate for. A weight that no branch depends on is in none."""
    encoder, branches = model.encoder, list(model.encoder.branches.values())
    found: dict[str, list[nn.Parameter]] = {
        "head": list(model.head.parameters()),
        "codebook": [weight for branch in branches for weight in branch.aggregation.parameters()],
        "projection": [branch.projection.directions for branch in branches if branch.projection is not None],
        "assignments": [],
        "backbone": [],
    }
    for name, network in encoder.networks.items():
        sources = [tap.source for tap in encoder.taps if tap.network == name]
        if any(source.logits for source in sources):
            found["assignments"] += network.backbone.classifier_parameters()
        deepest = max((source.block for source in sources), default=-1)
        for block in range(network.backbone.depth - encoder.trainable.get(name, 0), deepest + 1):
            found["backbone"] += network.backbone.block_parameters(block)
    return found


class EndToEnd(nn.Module):
    """The state of one end-to-end training. Its own weights, the patch loss's heads, are not the model's."""

    def __init__(
        self, model: SceneModel, settings: Finetune, head: Head, coder: Coder, train: Split, val: Split | None
    ):
        super().__init__()
        self.model: SceneModel
        object.__setattr__(self, "model", model)  # not a child: its weights belong to the SceneClassifier
        self.settings, self.head_settings, self.coder, self.train_split, self.val_split = (
            settings,
            head,
            coder,
            train,
            val,
        )
        self.bank: Bank | None = None
        self.best: dict[str, Any] = {}
        self.patch_heads = Named(
            {
                name: nn.Linear(branch.aggregation.width, len(model.classes))
                for name, branch in model.encoder.branches.items()
                if settings.patch_loss and branch.settings.region == "patches"
            }
        ).to(model.device)
        for weight in self.patch_heads.parameters():
            nn.init.zeros_(weight)
        rated = [(weights, getattr(settings, part)) for part, weights in parts(model).items()]
        self.groups = [{"params": weights, "peak": rate} for weights, rate in rated if weights and rate]
        if not self.groups:
            raise PatchNetError(
                "No part of the model has a learning rate; raise one under `finetune`, or train no epochs."
            )
        model.requires_grad_(False)
        for weight in (weight for weights, rate in rated if rate for weight in weights):
            weight.requires_grad_(True)
        if self.patch_heads.by_name:
            self.groups.append({"params": list(self.patch_heads.parameters()), "peak": PATCH_HEAD_RATE})
        for network in model.encoder.networks.values():
            network.backbone.checkpointing = settings.checkpointing
        self._encode = torch.compile(self._codes) if settings.compile else self._codes

    def loss(self, batch: Tensor | Frozen, labels: Tensor) -> Tensor:
        assert self.bank is not None
        codes, patch_logits = self._encode(batch)
        loss = cross_entropy(self.bank.scores(codes, labels), labels)
        if self.settings.head:  # next to nothing while the head fits every image, but the main signal on large data
            loss = loss + cross_entropy(self.model.head(codes), labels)
        for logits in patch_logits:
            weak = cross_entropy(logits.float().mT, labels[:, None].expand(logits.shape[:2]))
            loss = loss + self.settings.patch_loss * weak / len(patch_logits)
        return loss

    def begin(self) -> Figures | None:
        """Fill the bank. A new training enters its starting point as the first candidate, and gives its figures."""
        self.bank = Bank(self.model.head, self.coder.codes(self.train_split))
        if self.best or self.val_split is None:
            return None
        figures = self.coder.scores(self.val_split, self.model.head)[0].figures()
        self.best = {"least_accuracy": figures["accuracy"]}
        self._consider(figures, 0)
        return figures

    def end_epoch(self, epoch: int) -> Figures | None:
        """Refit the head to the codes as they now are, renew the bank, and weigh this epoch against the best."""
        self.bank = None  # free it first
        head, train = self.model.head, self.coder.codes(self.train_split)
        scored = None
        if self.settings.head and self.settings.refit_head:
            val = None if self.val_split is None else self.coder.codes(self.val_split)
            scored = fit_head(head, self.head_settings, train, val, refit=True)
            share(head)
        elif self.val_split is not None and self.settings.head:
            scored = calibrate_on(head, self.coder.codes(self.val_split))
        elif self.val_split is not None:
            scored = self.coder.scores(self.val_split, head)[0]
        self.bank = Bank(head, train)
        if scored is None:
            return None
        figures = scored.figures()
        self._consider(figures, epoch)
        return figures

    def keep_best(self) -> None:
        if self.best:
            self.model.load_state_dict(self.best["state"], strict=False)

    def _consider(self, figures: Figures, epoch: int) -> None:
        """The best epoch has the lowest loss among those that are as accurate as the start."""
        if figures["accuracy"] >= self.best["least_accuracy"] and figures["loss"] < self.best.get("loss", torch.inf):
            state = self.model.state_dict(keep_vars=True).items()
            moving = {key: x.detach().cpu().clone() for key, x in state if x.requires_grad or key.startswith("head.")}
            self.best.update(loss=figures["loss"], epoch=epoch, state=moving)

    def _codes(self, batch: Tensor | Frozen) -> tuple[dict[str, Tensor], list[Tensor]]:
        read, codes, patch_logits = self.model.encoder.read(batch), {}, []
        for name, branch in self.model.encoder.branches.items():
            inputs = branch.inputs(*(read[tap] for tap in branch.taps))
            codes[name] = branch.aggregation(*inputs)
            if name in self.patch_heads.by_name:
                patch_logits.append(self.patch_heads[name](inputs[0]))
        return codes, patch_logits
