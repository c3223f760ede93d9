"""Kept steps still load, trained data is never scored as unseen, and no setting is dropped in silence."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
from click.testing import CliRunner

from robostage.core.errors import RobostageError, SettingsError
from robostage.core.main import main
from robostage.train import Policy, get_config
from robostage.train.data import DataConfig, Demonstrations
from robostage.train.data.split import split_episodes, without_leaks
from robostage.train.export import export_checkpoint
from robostage.train.improve.loop import advance
from robostage.train.improve.settings import ImproveSettings
from robostage.train.open_loop.measure import OpenLoopSettings, evaluate_open_loop
from tests.train.model.support import random_request
from tests.train.synthetic import ARM_NAMES, episodes_of, gripper_paths, joint_paths, name_columns
from tests.train.training.support import folder_of, parse_arguments, run, small_config


@pytest.fixture
def arm(make_dataset):
    def make(*seeds):
        paths = np.concatenate([np.dstack([joint_paths(seed=seed), gripper_paths()]) for seed in seeds])
        return str(name_columns(make_dataset(episodes_of(paths)), ARM_NAMES))

    return make


def test_a_kept_lora_step_outlives_a_run_on_another_base(libero_dataset, tmp_path):
    config, request = small_config(libero_dataset, num_train_steps=1), random_request()
    bases = [run(replace(config, seed=seed), tmp_path, exp_name=f"base{seed}").checkpoint.path for seed in (1, 2)]
    lora = replace(config, trainable="lora")
    best = shutil.copytree(
        run(lora, tmp_path, pytorch_weight_path=bases[0]).checkpoint.path, folder_of(tmp_path) / "best"
    )
    before = Policy.load(best).infer(request, seed=1)["actions"]
    run(lora, tmp_path, pytorch_weight_path=bases[1], overwrite=True)
    for folder in (best, export_checkpoint(best, tmp_path / "exported", format="lerobot-plugin")):
        np.testing.assert_array_equal(Policy.load(folder).infer(request, seed=1)["actions"], before)
    (best / "frozen.safetensors").unlink()  # as an earlier release left it
    with pytest.raises(RobostageError, match="is not the base"):
        export_checkpoint(best, tmp_path / "broken", format="lerobot-plugin")
    assert not (tmp_path / "broken").exists()


def test_a_test_set_loses_the_episodes_that_were_trained_on(arm, tmp_path):
    extra = arm(1)
    config = small_config(arm(0), num_train_steps=1, data={"extra_repo_ids": (extra,), "held_out_share": 0})
    checkpoint = run(config, tmp_path).checkpoint.path
    with pytest.raises(SettingsError, match="trained on every episode"):
        evaluate_open_loop(checkpoint, OpenLoopSettings(test_repo_id=extra))
    result = evaluate_open_loop(checkpoint, OpenLoopSettings(test_repo_id=arm(1, 2), chunks=3, speeds=(1,)))
    assert list(result.episodes) == [3, 4, 5]


def test_twins_are_held_out_together(arm, tmp_path):
    dataset = arm(0, 1)
    config = small_config(dataset, num_train_steps=1, data={"extra_repo_ids": (dataset,), "held_out_share": 0.1})
    checkpoint = run(config, tmp_path).checkpoint.path
    first, twin = evaluate_open_loop(checkpoint, OpenLoopSettings(chunks=2, speeds=(1,))).episodes
    assert twin == first + 1_000_000
    run(replace(config, num_train_steps=2), tmp_path)
    assert list(evaluate_open_loop(folder_of(tmp_path), OpenLoopSettings(chunks=2, speeds=(1,))).episodes) == [
        first,
        twin,
    ]


@pytest.mark.parametrize("seed", range(30))
def test_no_split_has_a_twin_on_both_sides(seed):
    rng = np.random.default_rng(seed)
    motions = dict(enumerate(map(str, rng.integers(rng.integers(1, 9), size=rng.integers(1, 12)))))
    drawn = split_episodes(dict.fromkeys(motions, ""), rng.random(), seed)
    for is_begun in (False, True):
        split = without_leaks(drawn, motions, is_begun=is_begun)
        assert split.train and sorted(split.train + split.held_out) == list(motions)
        assert {motions[number] for number in split.train}.isdisjoint(motions[number] for number in split.held_out)
        assert not is_begun or set(split.held_out) <= set(drawn.held_out)


@pytest.mark.parametrize("number", [7, 1_000_007, 2_000_000])
def test_an_episode_that_does_not_exist_is_refused(arm, number):
    with pytest.raises(SettingsError, match="episode"):
        Demonstrations.open(DataConfig(repo_id=arm(0), extra_repo_ids=(arm(1),), episodes=(0, number)))


@pytest.mark.parametrize("replaced", [0, 1])
def test_a_loop_notices_replaced_episodes_once_it_has_used_them(arm, tmp_path, replaced):
    given = [shutil.copytree(arm(seed), tmp_path / f"data{seed}") for seed in (0, 1)]
    policy = run(small_config(str(given[0]), num_train_steps=1), tmp_path).checkpoint.path
    settings = ImproveSettings(policy=policy, rollouts=(given[1],), train_steps=1)

    def put(source):
        shutil.rmtree(given[replaced])
        shutil.copytree(source, given[replaced])

    advance(tmp_path / "loop", settings)
    put(used := arm(2))
    assert advance(tmp_path / "loop", settings)
    shutil.copytree(policy, tmp_path / "loop/checkpoints/pi05_tiny/best_tries-1/1")
    put(arm(3))
    with pytest.raises(SettingsError, match="has other episodes"):
        advance(tmp_path / "loop", settings)
    put(used)
    assert advance(tmp_path / "loop", replace(settings, rollouts=(given[1], given[0])))


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("improve --project-root out --policy p --rollouts r --controls successes", "--controls cannot go"),
        ("improve --project-root out --policy p --rollouts r --controls demonstrations", "--controls cannot go"),
        ("run pi05_tiny --exp-name a --model.action-horizon 1000000000", "action-horizon"),
        ("run pi05_tiny --exp-name a --trainable lora --lora.rank 100000", "lora.rank"),
        ("run pi05_tiny --exp-name a --data.extra-repo-ids b --data.weights 1e308 1e308", "data.weights"),
        ("run pi05_tiny --exp-name a --batch-size 1000000000", "batch-size"),
        ("run pi05_tiny --exp-name a --lr-schedule.peak-lr 1e308", "peak-lr"),
    ],
)
def test_flags_beyond_their_limits_are_refused(flags, cause, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = CliRunner().invoke(main, ["train", *flags.split()])
    assert isinstance(result.exception, SystemExit) and cause in result.output


def test_a_config_file_takes_the_base_and_lists_as_flags_spell_them(tmp_path):
    (tmp_path / "base").mkdir()
    lines = 'extends = "pi05"\npytorch_weight_path = "base"\nspeeds = "0.5 1"\n[data]\naction_dims = "0-2,5"\n'
    (file := tmp_path / "own.toml").write_text(lines)
    config, options = parse_arguments([str(file), "--exp-name", "a"])
    assert options.pytorch_weight_path == tmp_path / "base"
    assert config.data.action_dims == ("0-2", "5") and config.data.speeds == (0.5, 1)
    _, options = parse_arguments([str(file), "--exp-name", "a", "--pytorch-weight-path", str(tmp_path / "other")])
    assert options.pytorch_weight_path == tmp_path / "other"
    file.write_text('extends = "pi05"\nkeep_checkpoints = 1\n')
    with pytest.raises(SettingsError, match="Give it as --keep-checkpoints"):
        get_config(str(file))
