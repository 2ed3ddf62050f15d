"""A run's figures as rows, and as a table for the terminal."""

import statistics
from collections.abc import Mapping, Sequence
from typing import Any

from patchnet.errors import UNCALIBRATED

ACCURACIES = ("accuracy", "mean_class_accuracy", "top5_accuracy")
STAGE_TITLES = {"weak": "weak supervision (vote)", "closed_form": "closed form", "end_to_end": "end to end"}
COSTS = ("megabytes", "images_per_second")
TITLES = {"probe": "linear probe"}


def rows(metrics: Mapping[str, Any]) -> list[dict[str, Any]]:
    """The model, its stages if it had several, and the baselines. What a row lacks is None."""
    if "accuracy" not in metrics:
        return []
    stages = metrics.get("stages", {})
    named = [("model", {**metrics, "seconds": metrics.get("seconds", {}).get("total")})]
    named += [(f"stage: {STAGE_TITLES[name]}", figures) for name, figures in stages.items() if len(stages) > 1]
    named += [(TITLES.get(name, name), figures) for name, figures in metrics.get("baselines", {}).items()]
    table = []
    for name, figures in named:
        low, high = figures["interval"]
        least, most = figures.get("difference_interval", (None, None))
        table.append(
            {"name": name, "accuracy": figures["accuracy"], "low": low, "high": high}
            | {"mean_class_accuracy": figures["mean_class_accuracy"], "difference": figures.get("difference")}
            | {"difference_low": least, "difference_high": most}
            | {"code_width": figures.get("code_width"), "seconds": figures.get("seconds")}
            | {key: figures.get(key) for key in COSTS}
        )
    return table


def cells(metrics: Mapping[str, Any]) -> list[list[str]]:
    """`rows` as text, under a header."""
    table = [
        ["", "accuracy", "95% interval", "class mean", "points vs. model", "code width", "seconds", "MB", "images/s"]
    ]
    for row in rows(metrics):
        paired = [row[key] for key in ("difference", "difference_low", "difference_high")]
        table.append(
            [
                row["name"],
                f"{row['accuracy']:.1%}",
                f"{100 * row['low']:.1f} to {100 * row['high']:.1f}",
                f"{row['mean_class_accuracy']:.1%}",
                "" if paired[0] is None else "{:+.1f} ({:+.1f} to {:+.1f})".format(*(100 * x for x in paired)),
                "" if row["code_width"] is None else f"{row['code_width']:,}",
                "" if row["seconds"] is None else f"{row['seconds']:.1f}",
                *("" if row[key] is None else f"{row[key]:,.{0 if row[key] > 20 else 1}f}" for key in COSTS),
            ]
        )
    return [list(line) for line in zip(*(column for column in zip(*table) if any(column[1:])))]


def caption(metrics: Mapping[str, Any]) -> str:
    if "accuracy" not in metrics and metrics.get("calibrated") is False:
        return f"{metrics['classes']} classes, and no photographs. `patchnet test` scores it on labelled ones."
    if "accuracy" not in metrics:
        return (
            "The networks have trained on every test image." if metrics.get("left_out") else "There is no test split."
        ) + (f" Validation accuracy: {metrics['val']['accuracy']:.1%}." if metrics.get("val") else "")
    kind = "synthetic test scenes" if metrics.get("synthetic") else "test images"
    repeats = f", {metrics['repeats']} of which repeat an image of another split" if metrics.get("repeats") else ""
    left_out = f" Left out: {metrics['left_out']:,} that the model has seen, or their twins." * bool(
        metrics.get("left_out")
    )
    return f"{metrics['images']:,} {kind}{repeats}; {metrics['classes']} classes.{left_out}"


def notes(metrics: Mapping[str, Any]) -> list[str]:
    """What a reader of the table must know too."""
    found = [*metrics.get("changes", []), *[UNCALIBRATED] * (metrics.get("calibrated") is False)]
    if changed := [name for name, figures in metrics.get("baselines", {}).items() if "changes" in figures]:
        found.append(f"These baselines depart from their settings, as metrics.json says: {', '.join(changed)}.")
    if (epoch := metrics.get("kept_epoch")) is not None:
        reason = ", the closed form, as no later one did better on the validation images" * (not epoch)
        found.append(f"End-to-end training kept epoch {epoch}{reason}.")
    if (more := metrics.get("unlabelled")) is not None:
        repeats = more["listed"] - more["used"]
        found.append(
            f"Unlabelled photographs: {more['used']:,} taught; {repeats:,} left out, as they repeat a labelled one."
        )
    if (suspects := metrics.get("suspects")) is not None:
        found.append(
            f"Suspect labels: {suspects['listed']:,} in suspects.csv, {suspects['likely']:,} of them strongly so."
        )
    return found


def text(metrics: Mapping[str, Any]) -> str:
    columns = list(zip(*cells(metrics)))
    padded = [
        [(str.rjust if index else str.ljust)(cell, max(map(len, column))) for cell in column]
        for index, column in enumerate(columns)
    ]
    return "\n".join([caption(metrics), *("  ".join(line).rstrip() for line in zip(*padded)), *notes(metrics)])


def over_partitions(runs: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """The mean of each accuracy over several runs, with its standard deviation beside it."""

    def spread(figures: Sequence[Mapping[str, Any]]) -> dict[str, float]:
        values = {key: [one[key] for one in figures] for key in ACCURACIES}
        deviations = {f"{key}_deviation": statistics.stdev(found) for key, found in values.items()}
        return {key: statistics.mean(found) for key, found in values.items()} | deviations

    nested = {
        part: {name: spread([run[part][name] for run in runs]) for name in runs[0][part]}
        for part in ("stages", "baselines")
    }
    return {**spread(runs), **nested, "partitions": len(runs)}
