"""Claiming an output folder, and format versions."""

import pytest

from robostage.core.errors import DatasetError, RobostageError, SettingsError
from robostage.core.files import read_json
from robostage.core.outputs import check_version, claim_output


def claim(folder, **record):
    with claim_output(folder, "meta/record.json", {"version": 2, "seed": 0, **record}):
        pass


def test_older_versions_are_read_and_newer_ones_refused():
    check_version("file", 1, 2)
    check_version("file", 2, 2)
    with pytest.raises(SettingsError, match="file has format version 3.*Upgrade"):
        check_version("file", 3, 2, SettingsError)


@pytest.mark.parametrize("version", [None, "1", 1.5, True, 0])
def test_a_missing_or_invalid_version_is_a_clear_error(version):
    with pytest.raises(DatasetError, match="file has .*format version.*damaged"):
        check_version("file", version, 2)


def test_a_rerun_needs_the_same_settings_and_sweeps_partial_files(tmp_path):
    claim(tmp_path, version=1)
    (tmp_path / "meta" / ".partial-1.json").touch()
    with pytest.raises(SettingsError, match="seed: was 0, now 1"):
        claim(tmp_path, seed=1)
    claim(tmp_path)
    assert [file.name for file in (tmp_path / "meta").iterdir()] == ["record.json"]
    assert read_json(tmp_path / "meta" / "record.json") == {"version": 2, "seed": 0}
    with pytest.raises(DatasetError, match="Upgrade"):
        claim(tmp_path, version=1)


def test_a_foreign_folder_is_left_untouched(tmp_path):
    (tmp_path / "notes.txt").touch()
    with pytest.raises(SettingsError, match="other files"):
        claim(tmp_path)
    assert [file.name for file in tmp_path.iterdir()] == ["notes.txt"]


def test_a_claimed_folder_is_refused_to_others(tmp_path):
    with claim_output(tmp_path), pytest.raises(RobostageError, match="already working on"):
        claim(tmp_path)
