"""Compare the hardware that runs recorded, for executors that cannot predict their machines."""

from collections.abc import Collection, Mapping, Sequence

from harness.store.record import NUMERIC_HARDWARE_KEYS, FingerprintMismatch, RunRecord


def unknown_hardware(expected: Collection[str]) -> list[str]:
    """Return the aspects of the hardware that matter, and that an executor could not predict."""
    return [name for name in NUMERIC_HARDWARE_KEYS if name not in expected]


def hardware_in_use(
    aspects: Sequence[str], own: Sequence[RunRecord], other_side: Sequence[RunRecord], began: str
) -> dict[str, set[str]]:
    """Return the values that each hardware aspect has in the runs started by this command.

    Until such a run exists, the values come from the other side's stored runs.
    """
    new = [run for run in (*own, *other_side) if run.created > began and run.fingerprint.hardware]
    machines = [run.fingerprint.hardware for run in new or other_side]
    return {name: {str(m[name]) for m in machines if name in m} for name in aspects}


def hardware_mismatches(
    run: RunRecord, in_use: Mapping[str, set[str]]
) -> list[FingerprintMismatch]:
    """Return the ways in which a run's machine is unlike every machine in use."""
    hardware = run.fingerprint.hardware
    return [
        FingerprintMismatch("hardware", name, str(hardware[name]))
        for name, values in in_use.items()
        if values and name in hardware and str(hardware[name]) not in values
    ]


def gpu_models(runs: Collection[RunRecord], cases: Collection[str]) -> set[str]:
    """Return the GPU models that the runs of these cases recorded."""
    return {
        gpu for run in runs if run.case in cases if (gpu := run.fingerprint.hardware.get("gpu"))
    }


def cases_on_different_gpus(
    base: Collection[RunRecord], head: Collection[RunRecord], scores: Mapping[str, float]
) -> list[str]:
    """Return the cases whose sides share no GPU model, unless their scores are equal anyway."""
    base_scores = {run.slot: scores.get(run.id) for run in base}
    differing = {run.case for run in head if scores.get(run.id) != base_scores.get(run.slot)}
    models = {case: (gpu_models(base, [case]), gpu_models(head, [case])) for case in differing}
    return sorted(case for case, (old, new) in models.items() if old and new and not old & new)
