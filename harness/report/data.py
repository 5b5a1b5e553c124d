"""Render report.json. Its keys are a public interface: add keys, but never rename or remove one."""

import json
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from harness.base.redaction import redacted
from harness.diagnosis.first_difference import FirstDifference
from harness.diagnosis.moved import Move
from harness.judging.computation import Computation
from harness.judging.evidence import SideRuns
from harness.judging.result import Estimate, MeanResult
from harness.judging.scores import AREA, FINAL
from harness.report.content import EnvResult, Report
from harness.report.tables import mean_final

FORMAT_VERSION = 1


def _change(change: Estimate | None) -> dict[str, Any] | None:
    if not change:
        return None
    return {
        "estimate": change.estimate,
        "interval": [change.low, change.high] if change.has_interval else None,
        "scale": change.scale,
        "relative": change.estimate / change.scale if change.scale else None,
    }


def _side(side: SideRuns) -> dict[str, Any]:
    return {
        "seeds": list(side.good),
        "mean": mean_final(side),
        "final_scores": side.scores[:, FINAL].tolist(),
        "areas": side.scores[:, AREA].tolist(),
        "failed": [{"seed": seed, "reason": reason} for seed, reason in side.failed.items()],
        "unfinished": side.unfinished,
    }


def _env(env: EnvResult, figure: str) -> dict[str, Any]:
    final, area = env.changes or (None, None)
    return {
        "env_id": env.env_id,
        "case": env.case,
        "metric": env.metric,
        "goal": env.goal,
        "margin": env.margin,
        "watched": env.watched,
        "holds_up_pass": env.holds_up_pass,
        "verdict": env.verdict,
        "sentence": env.sentence,
        "decided_by": ("final", "area")[env.measure],
        "final": _change(final),
        "area": _change(area),
        "before": _side(env.before),
        "after": _side(env.after),
        "steps": env.span,
        "seeds_needed": env.seeds_needed,
        "detectable_drop": env.detectable_drop,
        "figure": figure,
    }


def _mean(mean: MeanResult, main_metric: str) -> dict[str, Any]:
    return {
        "metric": mean.group or main_metric,
        "goal": mean.goal,
        "rows": mean.names,
        "final": _change(mean.changes[FINAL]),
        "area": _change(mean.changes[AREA]),
        "ruled_out": mean.ruled_out,
    }


def _move(move: Move) -> dict[str, Any]:
    fields = {name: value for name, value in vars(move).items() if name not in ("steps", "curves")}
    return fields | {"change": _change(move.change)}


def _first_difference(first: FirstDifference | None) -> dict[str, Any] | None:
    return asdict(first) | {"is_rounding": first.is_rounding} if first else None


def _computation(computation: Computation) -> dict[str, Any]:
    return {
        "status": computation.status,
        "updates": computation.updates,
        "first_difference": computation.first_difference and asdict(computation.first_difference),
        "reason": computation.reason,
        "random_streams": computation.random_streams,
        "tolerated": {
            "gradient_spikes": computation.spikes,
            "flipped_actions": computation.flipped_actions,
        },
        "ranks": dict(zip(("base", "head"), computation.ranks, strict=True)),
        "rank_drift": [
            {"side": role, **asdict(drift)}
            for role, drifts in computation.drifts.items()
            for drift in drifts
        ],
        "whole_runs": not computation.is_partial,
        "followed": [{"case": case, "seed": seed} for case, seed in computation.slots],
        "limits": computation.limits,
    }


def to_json(data: Mapping[str, Any]) -> str:
    """Serialize data as JSON, writing NaN and infinity as null because JSON has neither."""
    finite = json.loads(json.dumps(data), parse_constant=lambda name: None)
    return json.dumps(finite, indent=2, ensure_ascii=False) + "\n"


def render_json(report: Report, figures: Mapping[str, str]) -> str:
    speed = report.clues.throughput
    data = {
        "format_version": FORMAT_VERSION,
        "verdict": report.verdict,
        "sentence": report.sentence,
        "before": report.before,
        "after": report.after,
        "metric": report.result.metric,
        "margin": report.result.policy.margin,
        "gate": report.result.policy.gate,
        "guard": report.result.policy.guard,
        "accepted": redacted({key: dict(a) for key, a in report.result.policy.accepted.items()}),
        "confidence": 1 - 2 * report.result.policy.tail,
        "change": _change(report.change),
        "envs": [_env(env, figures[env.name]) for env in report.envs],
        "means": [_mean(mean, report.result.metric) for mean in report.result.means],
        "margin_open": report.result.margin_open,
        "seeds_needed": report.result.statistics.seeds_needed,
        "differences": [asdict(difference) for difference in report.clues.differences],
        "throughput": speed and asdict(speed) | {"change": speed.change},
        "notes": report.notes,
        "untested": report.untested,
        "changed_files": report.changed_files,
        "runs": report.runs,
        "commands": report.clues.commands,
        "moved": list(map(_move, report.clues.moved)),
        "first_difference": _first_difference(report.clues.first_difference),
        "computation": report.computation and _computation(report.computation),
        "failures": list(map(asdict, report.clues.failures)),
        "worst_run": report.clues.worst_run and asdict(report.clues.worst_run),
    }
    return to_json(data)
