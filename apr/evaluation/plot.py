"""The loss against size, as a picture."""

import io
import math
import os
from collections.abc import Mapping, Sequence

from matplotlib import rc_context, ticker
from matplotlib.figure import Figure

from apr.errors import UsageError
from apr.evaluation.result import Evaluation, loss_of

FORMATS = ("png", "svg", "pdf")


def format_of(path: str) -> str:
    kind = os.path.splitext(path)[1][1:].lower()
    if kind not in FORMATS:
        raise UsageError(f"{path}: a plot's name must end in .png, .svg or .pdf")
    return kind


def draw(
    models: Sequence[Evaluation],
    labels: Sequence[str],
    reference: str,
    kind: str,
    plain: Mapping[str, Evaluation] | None = None,
) -> bytes:
    """Draw a labelled point for each model, and a line through those that no smaller model beats.

    `plain` has, by label, what a model is without calibration. Each is a grey point, joined to its model.
    """
    figure = Figure(figsize=(7.5, 4.8), dpi=150, layout="constrained")
    axes = figure.subplots()
    unit, scale = ("GB", 1e9) if max(model.size for model in models) >= 2e9 else ("MB", 1e6)

    sizes, losses = [model.size / scale for model in models], [loss_of(model).value for model in models]
    best: list[tuple[float, float]] = []
    for size, loss in sorted(zip(sizes, losses, strict=True)):
        if not best or loss < best[-1][1]:
            best.append((size, loss))
    axes.plot(*zip(*best, strict=True), color="C0", alpha=0.35)
    errors = [0 if math.isnan(loss.error) else loss.error for loss in map(loss_of, models)]
    axes.errorbar(sizes, losses, errors, fmt="o", color="C0", markersize=4, capsize=4)
    for size, loss, label in zip(sizes, losses, labels, strict=True):
        axes.annotate(label, (size, loss), (7, 4), textcoords="offset points", fontsize=8, parse_math=False)

    for size, loss, label in zip(sizes, losses, labels, strict=True):
        if plain and (twin := plain.get(label)):
            points = [twin.size / scale, size], [loss_of(twin).value, loss]
            (line,) = axes.plot(*points, ":o", color="grey", markevery=[0], markerfacecolor="white", zorder=1)
            axes.legend([line], ["The same recipe or size, without calibration"], frameon=False)

    positive = [loss for loss in losses if loss > 0]
    if len(positive) == len(models):
        axes.set_yscale("log")
    elif positive:  # An exact copy has no place on a logarithmic axis.
        axes.set_yscale("symlog", linthresh=10 ** math.floor(math.log10(min(positive))))
    axes.yaxis.set_major_formatter(ticker.StrMethodFormatter("{x:g}"))
    axes.margins(x=0.15, y=0.1)
    axes.grid(alpha=0.25, which="both")
    axes.spines[["top", "right"]].set_visible(False)
    name = loss_of(models[0]).name
    axes.set(
        xlabel=f"Size in {unit}", ylabel=f"Mean {name}, with its standard error" if any(errors) else name
    )
    runtimes = " and ".join(sorted({model.runtime for model in models}))
    axes.set_title(
        f"Loss beside {reference}, on {models[0].tokens:,} tokens, in {runtimes}", parse_math=False
    )
    picture = io.BytesIO()
    with rc_context({"axes.formatter.min_exponent": 5}):  # Minor ticks then read 0.06, like the major ones.
        figure.savefig(picture, format=kind)
    return picture.getvalue()
