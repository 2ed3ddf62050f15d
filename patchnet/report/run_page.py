"""report.html"""

from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from patchnet import files
from patchnet.report.pages import render
from patchnet.report.pictures import Photographs
from patchnet.tasks.metrics import Scored

MOST_CELLS = 20_000  # of the confusion matrix; the fullest are drawn
BINS = 10


def write_report(
    path: Path,
    texts: list[str],
    table: list[list[str]],
    classes: list[str],
    scored: Scored | None,
    histories: Mapping[str, list[dict[str, float]]],
    photographs: Photographs,
) -> None:
    curves = [
        _curve(f"{stage}: {title}", history, key)
        for stage, history in histories.items()
        for key, title in (("loss", "training loss"), ("val_accuracy", "validation accuracy"))
        if any(key in entry for entry in history)
    ]
    page = render(
        "report",
        texts=texts,
        table=table,
        classes=classes,
        curves=curves,
        mistakes=photographs.mistakes(scored),
        galleries=list(photographs.galleries(scored)),
        **({} if scored is None else _confusion(scored, classes) | _calibration(scored)),
    )
    files.write(path, "".join(page))


def _confusion(scored: Scored, classes: list[str]) -> dict[str, Any]:
    cells = Counter(zip(scored.labels.tolist(), scored.scores.argmax(1).tolist()))
    images, usual = Counter(scored.labels.tolist()), {}
    for (label, guess), count in reversed(cells.most_common()):
        if label != guess:
            usual[classes[label]] = f"{classes[guess]} ({count})"
    found = scored.by_class(classes).items()
    by_class = [(one["accuracy"], name, one["images"], one["interval"], usual.get(name, "")) for name, one in found]
    return {
        "cells": [
            (label, guess, count, count / images[label]) for (label, guess), count in cells.most_common(MOST_CELLS)
        ],
        "by_class": sorted(by_class),
    }


def _calibration(scored: Scored) -> dict[str, Any]:
    sureness = scored.scores.softmax(1).amax(1)
    members = [(sureness * BINS).long().clamp_max(BINS - 1) == place for place in range(BINS)]
    bins = [
        (float(sureness[m].mean()), float(scored.correct[m].float().mean()), int(m.sum())) for m in members if m.any()
    ]
    return {"bins": bins, "calibration_error": scored.figures()["calibration_error"], "images": len(sureness)}


def _curve(title: str, history: list[dict[str, float]], key: str) -> dict[str, Any]:
    """Points in the unit square, and the ends of both axes."""
    epochs, values = zip(*((entry["epoch"], entry[key]) for entry in history if key in entry))
    ends = [(min(axis), max(axis)) for axis in (epochs, values)]
    scaled = [
        [(x - low) / (high - low) if high > low else 0.5 for x in axis]
        for axis, (low, high) in zip((epochs, values), ends)
    ]
    return {"title": title, "points": list(zip(*scaled, epochs, values)), "epochs": ends[0], "values": ends[1]}
