"""A setting's check, stored form and flag all follow from its one declaration."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import click
import numpy as np
import pytest
from click.testing import CliRunner

from robostage.core import cli
from robostage.core.errors import SettingsError
from robostage.core.flags import settings_flags
from robostage.core.settings import Settings, setting

type Mode = Literal["fast", "exact"]


@dataclass(frozen=True)
class Data(Settings):
    flag_prefix = "data."
    speeds: tuple[float, ...] = setting((1.0,), "Speeds.", above=0)
    episodes: tuple[int, ...] | None = setting(None, "Episodes.", flag_type=cli.EpisodeList())
    limit: float | None = setting(1.0, "A limit.", above=0, below=10)
    augment: bool = setting(True, "Augment.")
    width: int = setting(8, at_least=1)


@dataclass(frozen=True)
class Run(Settings):
    name: str = setting(help="The name.")
    data: Data = setting(Data(width=4))
    batch_size: int = setting(64, "Samples in one update.", at_least=1)
    mode: Mode | None = setting(None, "A mode.", flags=["--model.mode", "--mode"], shown_default="to suit")
    root: Path = setting(Path("out"), "A folder.")
    same_task: bool = setting(True, "Pairing.", flags=["--same-task/--any-task"])


def invoke(*words, **options):
    @cli.command("run")
    @settings_flags(Run, "given", **options)
    def command(given):
        click.echo(json.dumps(given, default=str))

    return CliRunner().invoke(command, words)


def given(*words, **options):
    result = invoke("--name", "a", *words, **options)
    assert result.exit_code == 0, result.output
    return json.loads(result.output)


def test_a_command_receives_only_the_flags_that_were_given():
    assert given() == {"name": "a"}
    words = "--batch_size 64 --data.speeds 0.5 2 --data.no-augment --data.limit none --data.episodes 0-2 --any-task"
    assert given(*words.split(), "--mode", "fast") == {
        "name": "a",
        "batch_size": 64,
        "mode": "fast",
        "same_task": False,
        "data": {"speeds": [0.5, 2.0], "augment": False, "limit": None, "episodes": [0, 1, 2]},
    }
    assert given("--model.mode", "None")["mode"] is None
    assert given("--limit", "2", short=["data.limit"])["data"] == {"limit": 2.0}


@pytest.mark.parametrize("words", [[], ["--name=a", "--data.width=2"], ["--name=a", "--mode=slow"]])
def test_missing_absent_and_misspelt_flags_are_usage_errors(words):
    assert invoke(*words).exit_code == 2


def test_help_shows_defaults_unless_a_preset_has_them():
    text = " ".join(invoke("--help").output.split())
    assert "Samples in one update. [default: 64]" in text and "[fast|exact|none] A mode. [default: to suit]" in text
    text = invoke("--help", preset=True, omit=["data"]).output
    assert "64" not in text and "--data" not in text


def test_changes_leave_the_rest_of_a_preset_alone():
    preset = Run("a", Data(limit=3, width=2), batch_size=8)
    assert preset.updated({"data": {"speeds": [2]}}) == Run("a", Data((2.0,), limit=3, width=2), batch_size=8)


def test_the_stored_form_is_plain_json_and_missing_keys_take_defaults():
    run = Run("a", Data(episodes=np.arange(2)), batch_size=np.int64(3), root="x")
    assert Run.from_dict(json.loads(json.dumps(run.to_dict()))) == run and run.root == Path("x")
    assert Run.from_dict({"name": "a", "data": {"limit": None}}) == Run("a", Data(limit=None, width=4))


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"batch_size": 0}, "--batch-size is 0. It must be 1 or more"),
        ({"batch_size": 2.5}, "whole number"),
        ({"batch_size": True}, "whole number"),
        ({"batch_size": None}, "whole number"),
        ({"batch_sise": 1}, "batch_sise is unknown. Did you mean 'batch_size'"),
        ({"mode": "fats"}, "--model.mode is 'fats'. Did you mean 'fast'"),
        ({"data": 3}, "names with values"),
        ({"data": {"limit": 10}}, "--data.limit is 10. It must be above 0 and below 10"),
        ({"data": {"limit": float("nan")}}, "finite"),
        ({"data": {"speeds": [1, -1]}}, "--data.speeds is -1"),
        ({"data": {"speeds": 1}}, "a list"),
        ({"data": {"augment": "no"}}, "true or false"),
        ({"data": {"width": 0}}, "width is 0"),
    ],
)
def test_a_bad_value_names_its_flag(values, message):
    with pytest.raises(SettingsError, match=message):
        Run.from_dict({"name": "a", **values})


def test_a_setting_with_no_default_must_be_stored():
    with pytest.raises(SettingsError, match="name is missing"):
        Run.from_dict({})
