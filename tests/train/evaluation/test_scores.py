import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from robostage.core.errors import DatasetError
from robostage.core.files import append_json_line, read_json_lines
from robostage.train.evaluation import Outcome, score
from robostage.train.evaluation.scores import ratio_of_sums


@settings(deadline=None, max_examples=30)
@given(st.integers(1, 500), st.floats(0, 1))
def test_the_success_interval_is_wilsons(trials, share):
    successes, z = round(trials * share), 1.959963984540054
    centre, half = successes + z**2 / 2, z * np.sqrt(successes * (trials - successes) / trials + z**2 / 4)
    [scored] = score(Outcome("a", start, 2.0, start < successes, 1) for start in range(trials))
    assert scored.success_interval == pytest.approx(
        np.array([centre - half, centre + half]) / (trials + z**2), abs=1e-9
    )


def test_the_realised_speeds_interval_covers_the_truth_95_times_in_100():
    rng, covered = np.random.default_rng(0), 0
    for _ in range(2000):
        lengths = rng.uniform(80, 160, 12)
        _, (low, high) = ratio_of_sums(lengths + rng.normal(0, 8, 12), lengths / 1.6 + rng.normal(0, 5, 12))
        covered += low <= 1.6 <= high
    assert 0.935 < covered / 2000 < 0.965


def test_realised_speed_counts_only_starts_that_succeed_at_both_and_crashes_count_apart():
    at_1x = [("a", 0, True, 100), ("a", 1, True, 140), ("b", 0, False, 300), ("b", 1, True, 999)]
    at_2x = [("a", 0, True, 60), ("a", 1, True, 90), ("b", 0, True, 10), ("b", 1, False, 240)]
    outcomes = [Outcome(task, start, 1.0, *rest) for task, start, *rest in at_1x]
    outcomes += [Outcome(task, start, 2.0, *rest, clipped_steps=5) for task, start, *rest in at_2x]
    outcomes += [Outcome("a", 2, 2.0, crash="boom"), Outcome("a", 0, 0.5, crash="boom")]
    slow, usual, fast = score(outcomes)
    assert (slow.episodes, slow.crashes, slow.success_rate, slow.realised_speed) == (0, 1, None, None)
    assert usual.realised_speed == 1
    assert (fast.episodes, fast.successes, fast.crashes, fast.success_rate) == (4, 3, 1, 0.75)
    assert (fast.realised_speed, fast.paired_starts, fast.clipped_share) == (240 / 150, 2, 20 / 400)


def test_a_jsonl_file_drops_a_torn_last_line_and_names_a_damaged_one(tmp_path):
    path = tmp_path / "episodes.jsonl"
    path.write_bytes(b'{"a": 1}\n{"a": 2')
    assert read_json_lines(path, growing=True) == [{"a": 1}]
    append_json_line(path, {"a": 3})
    assert read_json_lines(path, growing=True) == [{"a": 1}, {"a": 3}]
    path.write_bytes(b'{"a": 1}\n{a\n')
    with pytest.raises(DatasetError, match="line 2"):
        read_json_lines(path, growing=True)
