"""report.html"""

from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from patchnet import files
from patchnet.report import summary
from patchnet.report.pages import inline, render
from patchnet.report.pictures import Photographs
from patchnet.tasks.metrics import Scored

MOST_CELLS = 10_000  # of the confusion matrix; the fullest are drawn
MOST_PATH_BYTES = 2_000_000  # of the cells' samples that have no picture
SUSPECTS, BINS = 24, 10
CURVES = {"loss": "training loss", "val_loss": "validation loss", "val_accuracy": "validation accuracy"}


def write_report(
    path: Path,
    metrics: Mapping[str, Any],
    classes: list[str],
    scored: Scored | None = None,
    histories: Mapping[str, list[dict[str, float]]] = {},
    photographs: Photographs | None = None,
    suspects: Sequence[Any] = (),
) -> None:
    values: dict[str, Any] = {"metrics": metrics, "classes": classes, "table": summary.cells(metrics)}
    values["texts"] = [summary.caption(metrics), *summary.notes(metrics)]
    values["curves"] = [
        _curve(
            f"{summary.STAGE_TITLES[stage]}: {title}",
            history,
            key,
            metrics.get("kept_epoch") if stage == "end_to_end" else None,
        )
        for stage, history in histories.items()
        for key, title in CURVES.items()
        if any(key in entry for entry in history)
    ]
    if photographs is not None:
        values["suspects"] = [(one, photographs.of_row(one.row, 160)) for one in suspects[:SUSPECTS]]
    if scored is not None and photographs is not None:
        values |= _confusion(scored, classes, photographs) | _calibration(scored)
        values |= {"mistakes": photographs.mistakes(scored), "galleries": list(photographs.galleries(scored))}
    files.write(path, "".join(render("report", **values)))


def _confusion(scored: Scored, classes: list[str], photographs: Photographs) -> dict[str, Any]:
    counts = Counter(zip(scored.labels.tolist(), scored.scores.argmax(1).tolist())).most_common()
    images, shown, room = Counter(scored.labels.tolist()), photographs.cells(scored), MOST_PATH_BYTES
    usual = {classes[label]: f"{classes[guess]} ({count})" for (label, guess), count in counts[::-1] if label != guess}
    cells, samples = [(*cell, count, count / images[cell[0]]) for cell, count in counts[:MOST_CELLS]], []
    for label, guess, *_ in cells:
        kept = [one for rank, one in enumerate(shown[label, guess]) if one.image or not rank or room > 0]
        samples.append(
            [
                [one.path, one.caption[one.caption.rindex("(") + 1 : -1], inline(one.image, 55) if one.image else ""]
                for one in kept
            ]
        )
        room -= sum(len(one.path) + 15 for one in kept)
    by_class = sorted(
        (one["accuracy"], name, one, usual.get(name, "")) for name, one in scored.by_class(classes).items()
    )
    return {"cells": cells, "samples": samples, "by_class": by_class}


def _calibration(scored: Scored) -> dict[str, Any]:
    sureness = scored.sureness
    members = [(sureness * BINS).long().clamp_max(BINS - 1) == place for place in range(BINS)]
    bins = [
        (float(sureness[m].mean()), float(scored.correct[m].float().mean()), int(m.sum())) for m in members if m.any()
    ]
    return {"bins": bins, "thresholds": scored.by_threshold()}


def _curve(title: str, history: list[dict[str, float]], key: str, kept: int | None) -> dict[str, Any]:
    """Points in the unit square, and the ends of both axes."""
    epochs, values = zip(*((entry["epoch"], entry[key]) for entry in history if key in entry))
    ends = [(min(axis), max(axis)) for axis in (epochs, values)]
    scaled = [
        [(x - low) / (high - low) if high > low else 0.5 for x in axis]
        for axis, (low, high) in zip((epochs, values), ends)
    ]
    return {
        "title": title,
        "points": list(zip(*scaled, epochs, values)),
        "epochs": ends[0],
        "values": ends[1],
        "kept": kept,
    }
