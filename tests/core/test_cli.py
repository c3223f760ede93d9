import json

import click
import numpy as np
import pytest
from click.testing import CliRunner

from robostage.core import cli, open_dataset, sample_path, write_dataset
from robostage.core.main import main
from robostage.core.roles import choose_cameras, choose_column


@cli.command("echo")
@click.argument("config", required=False)
@click.option("--data.speed-set", "speeds", type=cli.ValueList(float))
@click.option("--cameras", type=cli.ValueList())
@click.option("--episodes", type=cli.EpisodeList())
@click.option("--extra-arg", multiple=True)
@click.option("--dry-run", is_flag=True)
def echo(**given):
    click.echo(json.dumps({name: value for name, value in given.items() if value}))


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        (["--data.speed-set", "0.75", "1", "tiny"], {"speeds": [0.75, 1], "config": "tiny"}),
        (["--data.speed_set=0.75,1", "--dry_run"], {"speeds": [0.75, 1], "dry_run": True}),
        (["--data.speed-set", "0.75 1", "-2"], {"speeds": [0.75, 1, -2]}),
        (["--data.speed-set", "1", "2", "--data.speed-set", "3"], {"speeds": [3]}),
        (["--cameras", "left arm", "a_b,", "c", "--dry-run"], {"cameras": ["left arm", "a_b", "c"], "dry_run": True}),
        (["--episodes", "0-2", "7"], {"episodes": [0, 1, 2, 7]}),
        (["--extra_arg", "--dry_run", "--extra-arg=--a_b=1"], {"extra_arg": ["--dry_run", "--a_b=1"]}),
    ],
)
def test_flags_as_people_type_them(words, expected):
    assert json.loads(CliRunner().invoke(echo, words).output) == expected


def run(*words):
    result = CliRunner().invoke(main, list(map(str, words)))
    assert result.exception is None or isinstance(result.exception, SystemExit), result.exception
    return result


def test_a_wrong_path_gets_one_message(tmp_path):
    (tmp_path / "empty").mkdir()
    (tmp_path / "notes.txt").write_text("hello")
    write_dataset(tmp_path / "no episodes", [])
    causes = {"absent": "does not exist", "empty": "is empty", "notes.txt": "not a dataset", "no episodes": "is empty"}
    for name, cause in causes.items():
        result = run("info", tmp_path / name)
        (line,) = result.stderr.splitlines()
        assert result.exit_code == 1 and str(tmp_path / name) in line and cause in line


def test_info_describes_what_is_there_and_names_what_is_not(episodes, tmp_path):
    write_dataset(tmp_path, episodes)
    (tmp_path / "data/chunk-000/episode_000001.parquet").unlink()
    result = run("info", tmp_path, "--json")
    found = json.loads(result.stdout)
    assert (found["frames"], found["tasks"]) == (54, {"lift the cube": 2, "pose le café": 1})
    assert result.exit_code == 1 and "episode_000001.parquet" in result.stderr
    assert run("info", tmp_path, "--episodes", "0,2", "--check").exit_code == 0


@pytest.mark.parametrize("format", ["lerobot", "rlds", "hdf5"])
def test_the_sample_exports_to_every_format(tmp_path, format):
    assert run("sample", tmp_path / "out", "--format", format, "--part", "rollouts").exit_code == 0
    copy, sample = open_dataset(tmp_path / "out"), open_dataset(sample_path("rollouts"))
    assert [episode.task for episode in copy] == [episode.task for episode in sample]
    for role in ("state", "action", "joints", "reward"):
        np.testing.assert_array_equal(
            *(each[-1].column(choose_column(each, role, None, "")) for each in (copy, sample))
        )
    ours, original = (each[-1].frames(choose_cameras(each, None, "")[1]).astype(int) for each in (copy, sample))
    assert np.abs(ours - original).mean() < 3


def test_the_sample_is_at_most_five_megabytes():
    assert 0 < sum(file.stat().st_size for file in sample_path().parent.rglob("*") if file.is_file()) <= 5_000_000
