"""A worse change never gets a milder verdict."""

import numpy as np
import pytest

import harness
from benchmark.pools import SHAPES
from harness.base.suite import Policy
from harness.judging.scores import Scores
from harness.judging.statistics import analyze_scores
from harness.judging.verdict import decide
from tests.harness.made_up import frame, spread

SEVERITY = ["improvement", "pass", "inconclusive", "regression"]


@pytest.mark.parametrize("fallen", [1, 2, 3, 4])
def test_any_number_of_clear_drops_is_a_regression(fallen):
    base = {f"game{i}": spread(40, 0.4, 3) for i in range(4)}
    head = {f"game{i}": spread(22 if i < fallen else 40, 0.3, 3) for i in range(4)}
    assert harness.compare(frame(base), frame(head)).verdict == "regression"


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("gate", ["each", "suite"])
def test_lowering_the_head_on_one_case_after_another(shape, gate):
    rng = np.random.default_rng(0)

    def scores(seeds):
        finals = SHAPES[shape](rng, seeds)
        return np.column_stack([finals, finals * rng.normal(0.7, 0.03, seeds)])

    def severity():
        cases = {
            str(number): Scores(*pair, seeds=(range(base_seeds), range(head_seeds)))
            for number, pair in enumerate(zip(base, head, strict=True))
        }
        return SEVERITY.index(decide(analyze_scores(cases, Policy(0.1, gate=gate))).verdict)

    for _ in range(6):
        count = rng.integers(2, 7)
        base_seeds, head_seeds = [(3, 3), (3, 3), (5, 5), (12, 4)][rng.integers(4)]
        base = [scores(base_seeds) for _ in range(count)]
        head = [scores(head_seeds) for _ in range(count)]
        severities = [severity()]
        for case in rng.integers(count, size=5):
            size = np.abs(head[case] if rng.random() < 0.5 else base[case].mean(0))
            head[case] = head[case] - rng.uniform(0.05, 0.5) * size
            severities.append(severity())
        assert severities == sorted(severities)
