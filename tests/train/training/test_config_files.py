import pytest

from robostage.core.errors import SettingsError
from robostage.train import get_config
from robostage.train.ablation.jobs import make_jobs
from robostage.train.ablation.settings import AblationSettings
from tests.train.training.support import parse_arguments


def write(folder, text):
    (folder / "my arm.toml").write_text(text, encoding="utf-8")
    return str(folder / "my arm.toml")


def test_a_file_equals_its_flags_and_flags_win_over_it(tmp_path):
    (tmp_path / "demos").mkdir()
    text = """\ufeffextends = "pi05_libero"\r
        batch-size = 8
        ema_decay = 0
        [data]
        repo_id = "demos"
        episodes = ["0-2", 7]
        action_limit = "none"
        action_dims = [0, "2-4"]
        speed-integration = "modulation"
        assets.asset-id = "é"
        speed_range = [0.5, 2]
    """
    flags = "--batch-size 8 --ema-decay 0 --data.episodes 0-2 7 --data.action-limit none --data.action-dims 0 2-4"
    flags += " --data.speed-integration modulation --data.assets.asset-id é --data.speed-range 0.5 2"
    by_flags, _ = parse_arguments(
        ["pi05_libero", "--exp-name=x", f"--data.repo-id={tmp_path / 'demos'}", *flags.split()]
    )
    assert get_config(write(tmp_path, text)) == by_flags.updated({"name": "my arm", "extends": "pi05_libero"})
    config, _ = parse_arguments([write(tmp_path, text), "--exp-name=x", "--data.online-sliding-speeds", "1", "3"])
    assert (config.data.speeds, config.data.speed_range, config.batch_size) == ((1, 3), None, 8)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("batch_size = 8", "no preset is named"),
        ('extends = "pi5"', "Did you mean 'pi05'"),
        ('extends = "pi05"\nbatchsize = 8', "Did you mean 'batch_size'"),
        ('extends = "pi05"\n[data]\nbatch_size = 8', "Did you mean 'batch_size'.*last \\[table\\]"),
        ('extends = "pi05"\nbatch_size = "8"', "--batch-size is '8'"),
        ('extends = "pi05"\nseeds = 3', "whole numbers"),
        ('extends = "pi05"\nversion = 2', "Upgrade"),
        ('extends = "pi05"\n[experiments.a]\nspeeds = [0]', "experiment 'a'.*--data.online-sliding-speeds"),
        ('extends = "pi05"\n[experiments."../a"]', "cannot be called"),
        ("extends: pi05", "not TOML.*line 1"),
    ],
)
def test_a_mistake_names_its_place(tmp_path, text, message):
    with pytest.raises(SettingsError, match=message) as caught:
        make_jobs(AblationSettings(train_config=write(tmp_path, text), project_root=tmp_path))
    assert "my arm.toml" in str(caught.value)
