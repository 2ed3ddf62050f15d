"""What a run has done so far. It is saved after each stage, and a resumed run goes on from it."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from patchnet.report.summary import STAGE_TITLES
from patchnet.tasks.comparison import Outcome
from patchnet.tasks.metrics import Figures, Scored, paired_difference


@dataclass
class Stage:
    val: Scored | None
    val_source: str
    test: Scored | None
    history: list[dict[str, float]] = field(default_factory=list)
    kept_epoch: int | None = None


@dataclass
class RunState:
    stages: dict[str, Stage] = field(default_factory=dict)
    baselines: dict[str, Outcome] = field(default_factory=dict)
    seconds: dict[str, float] = field(default_factory=dict)  # those of the head are part of the closed form's
    held_out: tuple[Tensor, Scored] | None = None  # training and validation rows, scored by fits without them
    closed_head: dict[str, Tensor] = field(default_factory=dict)  # solved with the drawn validation images too
    changes: list[str] = field(default_factory=list)  # where the data made the fit depart from its settings
    guesses: Tensor | None = None  # (n, C): a teacher's probabilities

    @classmethod
    def load(cls, path: Path) -> "RunState":
        with torch.serialization.safe_globals([cls, Stage, Outcome, Scored]):
            return torch.load(path, weights_only=True)

    def hold(self, rows: Tensor, scored: Scored) -> None:
        """Keep these held-out scores, in place of any earlier ones of those rows."""
        if self.held_out is not None:
            others = ~torch.isin(self.held_out[0], rows)
            rows = torch.cat([self.held_out[0][others], rows])
            scored = Scored.joined([self.held_out[1].subset(others), scored])
        self.held_out = rows, scored

    @property
    def last(self) -> Stage:
        return self.stages[max(self.stages, key=list(STAGE_TITLES).index)]

    def metrics(self, classes: list[str]) -> dict[str, Any]:
        """The part of metrics.json that the stages and baselines give."""
        last, scored, stages = self.last, self.last.test, dict[str, Figures]()
        for name, stage in self.stages.items():
            if stage.test is not None and scored is not None:
                paired = {} if stage is last else paired_difference(stage.test.correct, scored.correct)
                stages[name] = {**stage.test.figures(), **paired, "seconds": self.seconds[name]}
        val = {name: {**one.val.figures(), "source": one.val_source} for name, one in self.stages.items() if one.val}
        return {
            **({} if scored is None else {**scored.figures(), "per_class": scored.by_class(classes)}),
            **({} if last.kept_epoch is None else {"kept_epoch": last.kept_epoch}),
            **({} if last.val is None else {"threshold": last.val.suggested_threshold()}),
            "classes": len(classes),
            "stages": stages,
            "baselines": {name: outcome.figures(scored) for name, outcome in self.baselines.items()},
            "val": {} if last.val is None else {**last.val.figures(), "source": last.val_source, "stages": val},
            "seconds": {**self.seconds, "total": sum(self.seconds.values()) - self.seconds.get("head", 0)},
        }
