"""--max-kl and its outcome, in the same form for `apr eval` and for `apr release`."""

import sys
from collections.abc import Iterable, Mapping

import click

from apr.cli.failures import FAILED_GATE
from apr.cli.output import say
from apr.errors import UsageError
from apr.evaluation.result import Evaluation, loss_of


def _checked(_context: click.Context, _option: click.Parameter, max_kl: float | None) -> float | None:
    if max_kl is not None and not max_kl >= 0:  # click's FloatRange would let NaN pass.
        raise UsageError(f"--max-kl must be 0 or more, not {max_kl}")
    return max_kl


max_kl_flag = click.option(
    "--max-kl",
    metavar="X",
    type=float,
    callback=_checked,
    help="Exit with 3 if a mean KL divergence is above this.",
)


def above_limit(results: Iterable[Evaluation], max_kl: float | None) -> dict[str, float]:
    """Return the KL divergence of each model that fails, by its name."""
    losses = {result.name: loss_of(result).value for result in results}
    return {name: kl for name, kl in losses.items() if max_kl is not None and not kl <= max_kl}


def verdict_as_json(failed: Mapping[str, float], max_kl: float | None) -> dict[str, object]:
    verdict = {"passed": not failed, "max_kl": max_kl, "failed": list(failed)}
    return {"ok": not failed, "verdict": None if max_kl is None else verdict}


def exit_if_failed(failed: Mapping[str, float], max_kl: float | None) -> None:
    for name, kl in failed.items():
        say(f"apr: {name}: its KL divergence, {kl:.4g}, is above {max_kl:g}", error=True)
    if failed:
        sys.exit(FAILED_GATE)
