"""Drift between ranks, from the logs that the probe writes."""

import numpy as np
import pytest
import torch

from harness.judging.ranks import GlobalBatch, RankDrift, find_drift
from harness.probe.ranks import Rank, RankLog, find_normalizers, read_rank_logs, sketch

WEIGHTS = np.random.default_rng(0).normal(size=5000).astype(np.float32)


class RunningMeanStd:
    def __init__(self):
        self.mean, self.var, self.count = np.zeros(3), np.ones(3), 0


def drift_of(folder, at_update, before_rollout=lambda *_: None):
    """`at_update` gets the rank, the update and the normalizer, and may return a gradient."""
    for rank in range(2):
        log, normalizer = RankLog(str(folder), Rank(rank, 2)), RunningMeanStd()
        for update in range(1, 11):
            before_rollout(rank, update, normalizer)
            log.on_env_step()
            gradient = at_update(rank, update, normalizer)
            log.on_update(WEIGHTS, WEIGHTS if gradient is None else gradient)
    return find_drift(read_rank_logs(str(folder)))


def own_statistics(rank, update, normalizer):
    normalizer.mean += 0.01 * rank * (update >= 3)


def test_ranks_that_differ_by_rounding_do_not_drift(tmp_path):
    assert drift_of(tmp_path, lambda rank, *_: WEIGHTS * (1 + 1e-7 * rank)) == []


def test_one_gradient_that_was_not_reduced_is_a_drift(tmp_path):
    drifts = drift_of(tmp_path, lambda rank, update, _: WEIGHTS + 0.01 * rank * (update == 4))
    assert drifts == [RankDrift(4)]


def test_a_normalizer_that_is_never_synchronized_drifts(tmp_path):
    assert drift_of(tmp_path, own_statistics) == [RankDrift(4, "RunningMeanStd")]


def test_a_normalizer_that_is_synchronized_after_the_updates_does_not_drift(tmp_path):
    assert drift_of(tmp_path, own_statistics, lambda _, u, norm: norm.mean.fill(u)) == []


def test_only_running_statistics_are_taken_for_normalizers():
    class ObservationNormalizer(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("_mean", torch.zeros(3))
            self.register_buffer("_std", torch.ones(3))

    class EpisodeSummary:
        def __init__(self):
            self.mean, self.std = 1.0, 2.0

    objects = ObservationNormalizer(), RunningMeanStd(), torch.nn.BatchNorm1d(3), EpisodeSummary()
    normalizers = set(map(id, find_normalizers()))
    assert [id(candidate) in normalizers for candidate in objects] == [True, True, False, False]


def test_a_sketch_tells_a_permutation_apart():
    (norm, projection), (other_norm, other_projection) = sketch(WEIGHTS), sketch(WEIGHTS[::-1])
    assert norm == pytest.approx(other_norm)
    assert abs(projection - other_projection) > 0.01 * norm


def test_a_global_batch_is_the_sum_of_its_ranks():
    def line(elements, total):
        fields = dict(elements=elements, total=total, magnitude=elements)
        return {"batch": fields | {"draws_random_numbers": False}}

    whole = GlobalBatch.of([line(8, 3.0)])
    assert whole.has_same_data(GlobalBatch.of([line(4, 1.0), line(4, 2.0)]))
    assert not whole.has_same_data(GlobalBatch.of([line(4, 1.0), line(4, 2.1)]))
