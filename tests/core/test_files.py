import errno

import pytest

from robostage.core import DatasetError, RobostageError
from robostage.core.files import atomic_file, atomic_folder, exclusive, read_json_lines
from robostage.core.fingerprints import differences, fingerprint


def test_a_failed_write_keeps_the_old_file_and_names_it(tmp_path):
    path = tmp_path / "result.txt"
    path.write_text("old")
    with pytest.raises(OSError, match="result.txt"), atomic_file(path) as partial:
        partial.write_text("ha")
        raise OSError(errno.ENOSPC, "No space left on device")
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


@pytest.mark.parametrize("exists", [False, True])
def test_a_folder_is_whole_or_absent(tmp_path, exists):
    path = tmp_path / "out"
    if exists:
        path.mkdir()
    with pytest.raises(KeyboardInterrupt), atomic_folder(path) as partial:
        (partial / "first").touch()
        raise KeyboardInterrupt
    assert list(tmp_path.rglob("*")) == [path] * exists
    with atomic_folder(path) as partial:
        (partial / "second").touch()
    assert sorted(tmp_path.rglob("*")) == [path, path / "second"]


def test_a_lock_has_one_holder_at_a_time(tmp_path):
    for _ in range(2):
        with (
            exclusive(tmp_path / "lock", "the run"),
            pytest.raises(RobostageError, match="already working on the run"),
            exclusive(tmp_path / "lock", "the run"),
        ):
            pass


def test_json_lines_keep_their_text_and_name_a_bad_line(tmp_path):
    path = tmp_path / "tasks.jsonl"
    path.write_text('"a\u2028b"\n\n2\n', encoding="utf-16")
    assert read_json_lines(path) == ["a\u2028b", 2]
    path.write_text("1\n{\n")
    with pytest.raises(DatasetError, match="tasks.jsonl, line 2"):
        read_json_lines(path)


def test_a_growing_file_of_json_lines_may_be_absent_or_end_half_way_through_a_line(tmp_path):
    path = tmp_path / "episodes.jsonl"
    assert read_json_lines(path, growing=True) == []
    path.write_text('{"step": 1}\n{"step": 2')
    assert read_json_lines(path, growing=True) == [{"step": 1}]
    with pytest.raises(DatasetError, match="line 2"):
        read_json_lines(path)


def test_settings_are_compared_by_value():
    assert (
        fingerprint({"a": (1, 2), "b": 3}) == fingerprint({"b": 3, "a": [1, 2]}) != fingerprint({"a": [2, 1], "b": 3})
    )
    assert differences({"m": {"w": 1, "s": [1]}}, {"m": {"w": 2, "s": (1,)}}) == ["m.w: was 1, now 2"]
