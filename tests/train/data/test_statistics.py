import dataclasses
import json

import numpy as np
import pytest
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st

from robostage.core.episodes import Episode
from robostage.core.errors import DatasetError
from robostage.train.commands import norm_stats
from robostage.train.data import DataConfig, Demonstrations, Statistics, ensure_statistics, require_statistics
from robostage.train.data.assets import compute_statistics
from robostage.train.data.statistics import ColumnStatistics
from tests.train.synthetic import libero_episodes


def demos_of(path, **settings):
    return Demonstrations.open(DataConfig(repo_id=path, **settings))


def changed(demos, **settings):
    return demos.with_config(dataclasses.replace(demos.config, **settings))


def test_the_command_writes_exact_1x_statistics_and_decodes_nothing(libero_dataset, tmp_path, monkeypatch):
    for method in ("frames", "iter_frames"):
        monkeypatch.setattr(Episode, method, lambda *_: pytest.fail("an image was decoded"))
    arguments = ["--config-name", "pi05_libero_various_speed_all", "--repo-id", libero_dataset, "--asset_id", "mine"]
    arguments += ["--online-sliding-chunks", "--online-sliding-speeds", "0.5", "2", "--project-root", tmp_path]
    result = CliRunner().invoke(norm_stats.command, list(map(str, arguments)))
    assert result.exit_code == 0, result.output
    written = json.loads((tmp_path / "assets/pi05_libero_various_speed_all/mine/norm_stats.json").read_text())
    assert list(written) == ["norm_stats"]
    assert list(written["norm_stats"]) == ["state", "actions"]
    for key, column in (("state", "observation.state"), ("actions", "action")):
        values = np.concatenate([episode.columns[column] for episode in libero_episodes()]).astype(np.float64)
        q01, q99 = np.percentile(values, [1, 99], axis=0)
        wanted = {"mean": values.mean(axis=0), "std": values.std(axis=0), "q01": q01, "q99": q99}
        assert written["norm_stats"][key] == {name: pytest.approx(vector, abs=1e-12) for name, vector in wanted.items()}


@given(st.integers(0, 2**32), st.floats(1e-3, 1e3))
def test_normalising_is_undone_and_never_clips(seed, scale):
    values = (np.random.default_rng(seed).normal(size=(50, 3)) * scale).astype(np.float32)
    statistics = ColumnStatistics.of(values)
    normalized = statistics.normalize(3 * values)
    wanted = 2 * (3 * values - statistics.q01) / (statistics.q99 - statistics.q01 + 1e-6) - 1
    np.testing.assert_allclose(normalized, wanted, atol=1e-5)
    np.testing.assert_allclose(statistics.denormalize(normalized), 3 * values, atol=1e-5 * scale)


def test_experiments_share_one_computation_unless_it_is_retimed(libero_dataset):
    demos = demos_of(libero_dataset, gripper_dwell=0)
    plain = compute_statistics(demos)
    assert compute_statistics(changed(demos, online_sliding_speeds=(0.5, 2))) is plain
    fast = compute_statistics(changed(demos, online_sliding_speeds=(2,), norm_source="retimed"))
    np.testing.assert_allclose(fast.actions.std[:6], 2 * plain.actions.std[:6], rtol=0.05)
    np.testing.assert_array_equal(fast.state.q99, plain.state.q99)
    control = changed(demos, online_sliding_speeds=(1,), norm_source="retimed", norm_speeds=(2,))
    assert compute_statistics(control) is fast
    # Speeds are drawn evenly, so the many steps of a slow episode must not outvote the few of a fast one.
    mixed = compute_statistics(changed(demos, online_sliding_speeds=(0.5, 2), norm_source="retimed"))
    np.testing.assert_allclose(mixed.actions.mean[:6], 1.25 * plain.actions.mean[:6], atol=0.01)
    np.testing.assert_allclose(mixed.actions.std[:6], np.sqrt(4.25 / 2) * plain.actions.std[:6], rtol=0.06)


def test_statistics_are_kept_unless_forced_or_from_other_data(libero_dataset, tmp_path):
    path, demos = tmp_path / "norm_stats.json", demos_of(libero_dataset)
    with pytest.raises(DatasetError, match="no statistics at"):
        require_statistics(demos, path)
    ensure_statistics(demos, path)
    first = path.stat().st_ino
    ensure_statistics(changed(demos, online_sliding_speeds=(2,)), path)
    assert path.stat().st_ino == first
    ensure_statistics(demos, path, force=True)
    assert path.stat().st_ino != first

    fewer = demos_of(libero_dataset, episodes=(0, 1))
    for other in (fewer, changed(demos, online_sliding_speeds=(2,), norm_source="retimed")):
        with pytest.raises(DatasetError, match="made from other data"):
            require_statistics(other, path)
    assert ensure_statistics(fewer, path).state.q99[6] == 1
    assert require_statistics(fewer, path).fingerprint() == compute_statistics(fewer).fingerprint()


def test_a_crash_between_the_two_files_does_not_bless_the_old_statistics(libero_dataset, tmp_path, monkeypatch):
    path, fewer = tmp_path / "norm_stats.json", demos_of(libero_dataset, episodes=(0, 1))
    ensure_statistics(demos_of(libero_dataset), path)
    monkeypatch.setattr(Statistics, "save", lambda *_: None)
    ensure_statistics(fewer, path)
    with pytest.raises(DatasetError, match="episodes: was 6, now 2"):
        require_statistics(fewer, path)


def test_another_tools_file_is_used_if_it_fits(libero_dataset, tmp_path, capsys):
    path, demos = tmp_path / "norm_stats.json", demos_of(libero_dataset)

    def write(state_width):
        groups = {"state": [0.1] * state_width + [0.0] * (32 - state_width), "actions": [2.0] * 7 + [0.0] * 25}
        lists = {key: {"mean": v, "std": v, "q01": [-x for x in v], "q99": v} for key, v in groups.items()}
        path.write_text(json.dumps({"norm_stats": lists}))

    write(8)
    assert ensure_statistics(demos, path).actions.q99.tolist() == [2.0] * 7
    assert "another tool" in capsys.readouterr().err
    write(14)
    with pytest.raises(DatasetError, match="32 columns for `state`"):
        ensure_statistics(demos, path)


@pytest.mark.parametrize("text", ["[]", "{", '{"norm_stats": {"state": {"mean": [0]}}}'])
def test_a_damaged_file_is_named_and_force_replaces_it(libero_dataset, tmp_path, text):
    path, demos = tmp_path / "norm_stats.json", demos_of(libero_dataset)
    path.write_text(text)
    with pytest.raises(DatasetError, match="norm_stats.json"):
        ensure_statistics(demos, path)
    ensure_statistics(demos, path, force=True)
    assert Statistics.load(path).actions.width == 7


def test_a_newer_record_is_refused(libero_dataset, tmp_path):
    path, demos = tmp_path / "norm_stats.json", demos_of(libero_dataset)
    ensure_statistics(demos, path)
    (tmp_path / "provenance.json").write_text('{"version": 2}')
    with pytest.raises(DatasetError, match="version 2, and this robostage reads up to 1"):
        require_statistics(demos, path)
