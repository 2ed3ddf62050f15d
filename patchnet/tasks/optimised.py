"""A LightningModule with named parameter groups, under its own optimiser and schedule or a user's."""

import math
from collections.abc import Callable, Iterable
from typing import Any

from lightning.pytorch import LightningModule
from timm.scheduler import CosineLRScheduler
from timm.scheduler.scheduler import Scheduler
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from patchnet.errors import PatchNetError

Groups = list[dict[str, Any]]
MakeOptimizer = Callable[[Iterable[Any]], Optimizer] | None
MakeScheduler = Callable[[Optimizer], Any] | None
WARM_UP = 0.05  # share of the steps


class Optimised(LightningModule):
    """A user's optimiser gives its own rate to every group, and a user's scheduler steps once an epoch."""

    def __init__(self, optimizer: MakeOptimizer, lr_scheduler: MakeScheduler) -> None:
        super().__init__()
        self.make_optimizer, self.make_scheduler = optimizer, lr_scheduler

    def parameter_groups(self) -> Groups:
        """Each has a `name`, its `params` and its peak `lr`."""
        raise NotImplementedError

    def own_optimizer(self, groups: Groups) -> Optimizer:
        raise NotImplementedError

    @property
    def can_fuse(self) -> bool:
        """A fused Adam is several times faster, but Lightning cannot clip its gradients under float16."""
        return self.device.type in ("cpu", "cuda") and self.trainer.precision != "16-mixed"

    def own_schedule(self, optimizer: Optimizer) -> Scheduler | None:
        """A short warm-up and a cosine, or a constant rate if training has no set end."""
        steps = self.trainer.estimated_stepping_batches
        if not 0 < steps < math.inf:
            return None
        return CosineLRScheduler(optimizer, int(steps), warmup_t=int(WARM_UP * steps), t_in_epochs=False)

    def configure_optimizers(self) -> Any:
        groups = self.parameter_groups()
        if self.make_optimizer is None:
            optimizer = self.own_optimizer(groups)
        else:
            optimizer = self.make_optimizer([{"name": group["name"], "params": group["params"]} for group in groups])
        if self.make_scheduler is None:
            schedule = {"scheduler": self.own_schedule(optimizer), "interval": "step"}
        else:
            schedule = {"scheduler": self.make_scheduler(optimizer), "monitor": "val/loss"}
        return optimizer if schedule["scheduler"] is None else {"optimizer": optimizer, "lr_scheduler": schedule}

    def lr_scheduler_step(self, scheduler: Any, metric: Any) -> None:
        if isinstance(scheduler, Scheduler):
            scheduler.step_update(self.global_step)
        else:
            scheduler.step(*[metric] * isinstance(scheduler, ReduceLROnPlateau))

    def on_train_start(self) -> None:
        for config in self.trainer.lr_scheduler_configs:
            if isinstance(config.scheduler, Scheduler):
                self.lr_scheduler_step(config.scheduler, None)

    def on_load_checkpoint(self, content: dict[str, Any]) -> None:
        """Our schedule is a function of the step, so a resumed training follows the present rates and length."""
        is_own = type(self).configure_optimizers is Optimised.configure_optimizers and self.make_scheduler is None
        if not (is_own and content.get("optimizer_states") and self.trainer.state.fn == "fit"):
            return
        saved, groups = content["optimizer_states"][0]["param_groups"], self.parameter_groups()
        if [group.get("name") for group in saved] != [group["name"] for group in groups]:
            raise PatchNetError(
                "The checkpoint trained other parts; to start from its weights, use load_from_checkpoint."
            )
        content["lr_schedulers"] = []
        for old, new in zip(saved, groups) if self.make_optimizer is None else ():
            old.update({key: value for key, value in new.items() if key != "params"}, initial_lr=new["lr"])
