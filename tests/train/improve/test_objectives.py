"""The two objectives that learn from pairs."""

import functools
import json
import math
import shutil
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from safetensors.torch import load_file

from robostage.core import DatasetError, SettingsError, open_dataset
from robostage.core.pairs import SavedPairs
from robostage.pbrl import PairSettings, ReplayBuffer, build_pairs
from robostage.train.checkpoint import STATE_FILE, Checkpoint
from robostage.train.configs.resolve import resolve_config
from robostage.train.data import Demonstrations
from robostage.train.data.assets import compute_statistics
from robostage.train.model.weights import fill_weights
from robostage.train.training.preflight import check_inputs
from robostage.train.training.run_data import RunData
from robostage.train.training.tuning import trainable_model
from tests.train.improve.conftest import with_outcomes
from tests.train.synthetic import (
    ARM_NAMES,
    BLUE_PER_STEP,
    GREEN_PER_EPISODE,
    arm_episodes,
    libero_episodes,
    name_columns,
)
from tests.train.training.support import (
    assert_identical,
    assert_same_but_for_rounding,
    folder_of,
    losses,
    options_for,
    run,
    run_ranks,
    small_config,
)

PREFERENCE = {"beta": 0.1, "label_smoothing": 0.1, "loser_cap": 0.1}


def objective_of(config, root):
    demos = Demonstrations.open(config.data)
    return check_inputs(RunData(config, demos), options_for(root), compute_statistics(demos)).objective


def plain_loss(policy, frozen, batch, settings, capped):
    """One pair and one chunk at a time, beside a whole second model."""
    pairs, _, chunks = batch.shares_BSK.shape
    total = 0
    for pair in range(pairs):
        sums = [0, 0]
        for side, chunk in np.ndindex(2, chunks):
            if batch.shares_BSK[pair, side, chunk]:
                row = (2 * pair + side) * chunks + chunk
                one = batch.chunks[row : row + 1]
                inputs = one.observation, one.targets, one.noise
                ours, theirs = (model(*inputs, by_entry=True).actions[0] for model in (policy, frozen))
                valid = one.targets.action_mask[0]
                torch.testing.assert_close(ours[valid].mean(), policy(*inputs).actions[0])
                for step in valid.nonzero()[:, 0]:
                    change = ours[step, :7].sum() - theirs[step, :7].sum()
                    capped.append(bool(side == 1 and abs(change) > settings["loser_cap"]))
                    change = settings["loser_cap"] * change.sign().item() if capped[-1] else change
                    sums[side] += change / batch.shares_BSK[pair, side].count_nonzero()
        right, smoothing = torch.sigmoid(-settings["beta"] * (sums[0] - 0.25 * sums[1])), settings["label_smoothing"]
        total += -(1 - smoothing) * torch.log(right) - smoothing * torch.log(1 - right)
    return total / pairs


@pytest.mark.parametrize("trainable", ["lora", "all"])
def test_the_preference_loss_is_that_of_a_plain_loop_and_starts_at_log_2(paired, lora_start, tmp_path, trainable):
    config = paired.config("preference", pairs_settings=PREFERENCE, trainable=trainable, ema_decay=None)
    trained = run(config, tmp_path, pytorch_weight_path=lora_start, gradient_accumulation=2).checkpoint
    logged = [line["loss"] for line in losses(trained.path.parent) if "loss" in line]
    assert logged[0] == pytest.approx(math.log(2), abs=1e-7)

    objective, start = objective_of(config, tmp_path / "plain"), Checkpoint.open(lora_start)
    policy = fill_weights(trainable_model(config), start.weights())
    frozen = start.load_model().requires_grad_(False)  # as it is served, with its adapters merged
    weights, adamw = [weight for weight in policy.parameters() if weight.requires_grad], config.optimizer
    optimizer = torch.optim.AdamW(weights, betas=(adamw.b1, adamw.b2), eps=adamw.eps, weight_decay=adamw.weight_decay)
    expected, capped = [], []
    for step in range(1, 5):
        loss = plain_loss(policy, frozen, objective.batch(step, 0, 1), PREFERENCE, capped)
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(weights, adamw.clip_gradient_norm)
        optimizer.param_groups[0]["lr"] = config.lr_schedule.at(step - 1, 4)
        optimizer.step()
        expected.append(loss.item())
    assert logged == pytest.approx(expected, abs=2e-4) and np.ptp(logged) > 0.02 and any(capped) and not all(capped)

    state = load_file(trained.path / STATE_FILE)
    kept = {name.removeprefix("reference/") for name in state if name.startswith("reference/")}
    assert kept == {name for name, weight in policy.named_parameters() if weight.requires_grad}


def origins(chunks):
    """The episode and the frame of each row, read from its picture."""
    pixels = next(iter(chunks.observation.images.values()))[:, 16, 16].int()
    return list(
        zip((pixels[:, 1] // GREEN_PER_EPISODE).tolist(), (pixels[:, 2] // BLUE_PER_STEP).tolist(), strict=True)
    )


def test_a_pair_is_its_winner_then_its_loser_cut_into_chunks(paired, tmp_path):
    objective = objective_of(paired.config("preference", batch_size=24), tmp_path)
    batch, horizon = objective.batch(1, 0, 1), objective.config.model.action_horizon
    winners, losers = SavedPairs.open(paired.pairs).winners_and_losers()
    saved = [
        [
            [(one.episodes[n], one.starts[n] + at) for at in range(0, one.lengths[n], horizon)]
            for one in (winners, losers)
        ]
        for n in range(len(winners))
    ]
    for row in range(len(batch)):
        pair = batch[row : row + 1]
        found, counts = np.reshape(origins(pair.chunks), (2, -1, 2)), pair.shares_BSK[0].numpy()
        assert [list(map(tuple, found[side][counts[side] > 0])) for side in (0, 1)] in saved
        winners_times, losers_times = pair.chunks.noise.time.reshape(2, -1)
        assert torch.equal(winners_times, losers_times) and len(winners_times.unique()) == len(winners_times)
        assert len(pair.chunks.observation.speed.unique()) == 1
        assert len(pair.chunks.noise.actions[:, 0, 0].unique()) == len(pair.chunks)
    assert (batch.shares_BSK == 0).any() and len(batch.chunks.observation.speed.unique()) == 2

    drawn = objective_of(paired.config("preference", batch_size=24, pairs_settings={"max_chunks": 1}), tmp_path)
    torch.testing.assert_close(drawn.batch(1, 0, 1).shares_BSK[..., 0], batch.shares_BSK.sum(dim=2))


def test_a_rollout_is_retimed_from_its_own_speed_and_ends_with_its_segment(paired, tmp_path):
    pairs = objective_of(paired.config("clone_winners", data={"gripper_dwell": 0}), tmp_path).pairs
    segment = next(side for pair in pairs.training for side in pair if side.dataset.has_speeds and side.episode == 2)
    segment, rng = replace(segment, start=0, end=4), np.random.default_rng(0)
    recorded = open_dataset(paired.rollouts)[2].column("action")  # at 2x
    same, slower = (segment.sample(0, speed, rng) for speed in (2.0, 1.0))
    assert (same.speeds, slower.speeds) == ((2,), (1,))
    np.testing.assert_array_equal(same.chunks[0].actions[same.chunks[0].valid], recorded[:4])
    halves = slower.chunks[0].actions[slower.chunks[0].valid, :6]
    np.testing.assert_allclose(halves, recorded[:4, :6].repeat(2, axis=0) / 2, atol=1e-6)


def first_winner(demos, rollouts, root):
    """The episode of a winner among `rollouts`, as a run on `demos` reads it."""
    build_pairs(root / "pairs", ReplayBuffer.open(rollouts), settings=PairSettings(sequence_length=8, num_queries=20))
    config = small_config(demos).updated({"pairs": {"folders": [root / "pairs"]}})
    winner = objective_of(config, root).pairs.training[0][0]
    return winner.dataset.episodes[winner.episode]


def test_the_joints_of_rollouts_are_put_in_the_order_of_the_demonstrations(make_dataset, tmp_path):
    episodes = list(with_outcomes(arm_episodes(seed=1)))
    backwards = [
        replace(one, columns={k: v.T[::-1].T if v.ndim > 1 else v for k, v in one.columns.items()}) for one in episodes
    ]
    demos = name_columns(make_dataset(arm_episodes()), ARM_NAMES)
    winner = first_winner(demos, name_columns(make_dataset(backwards), ARM_NAMES[::-1]), tmp_path)
    np.testing.assert_array_equal(winner.actions, episodes[winner.number].columns["action"])


def test_rollouts_at_20_hz_go_unchanged_with_liberos_copy_that_says_10_fps(make_dataset, tmp_path):
    episodes = list(with_outcomes(libero_episodes()))
    for episode in episodes:
        episode.columns["observation.state"][:, 6:] = (0.025 - 0.015 * episode.columns["action"][:, 6:]) * [1, -1]
    info = make_dataset(episodes, fps=10) / "meta/info.json"
    info.write_text(json.dumps(json.loads(info.read_text()) | {"robot_type": "panda"}))
    winner = first_winner(info.parents[1], make_dataset(episodes), tmp_path)
    np.testing.assert_array_equal(winner.actions, episodes[winner.number].columns["action"])


def test_cloning_draws_from_the_winners_alone(paired, tmp_path):
    config = paired.config("clone_winners", batch_size=200, pairs_settings={"demonstration_share": 0})
    winners, _ = SavedPairs.open(paired.pairs).winners_and_losers()
    spans = zip(winners.episodes, winners.starts, winners.lengths, strict=True)
    frames = {(episode, start + offset) for episode, start, length in spans for offset in range(length)}
    assert set(origins(objective_of(config, tmp_path).batch(1, 0, 1))) <= frames
    mixed = objective_of(config.updated({"pairs": {"demonstration_share": 0.9}}), tmp_path)
    assert set(origins(mixed.batch(1, 0, 1))) - frames  # the demonstrations that no pair has


def test_two_processes_give_the_update_of_one_and_resume_exactly(paired, lora_start, tmp_path):
    lora = paired.config("preference", pairs_settings=PREFERENCE, trainable="lora", save_interval=100)
    cases = {
        "fsdp": (lora, {"strategy": "fsdp", "gradient_accumulation": 2}),
        "ddp": (lora, {"strategy": "ddp", "gradient_accumulation": 2}),
        "whole": (replace(lora, trainable="all"), {"strategy": "fsdp", "fast_paths": False}),
        "clone": (paired.config("clone_winners", trainable="lora"), {"strategy": "ddp"}),
    }
    options = functools.partial(options_for, pytorch_weight_path=lora_start)
    stopped = options(tmp_path / "stopped", **cases["fsdp"][1])
    launches = [(lora, stopped), (lora, replace(stopped, pytorch_weight_path=None))]
    launches += [(config, options(tmp_path / name, **more)) for name, (config, more) in cases.items()]
    assert run_ranks(2, launches, sigterm=True) == [0, 0]
    assert (folder_of(tmp_path / "stopped") / "2").is_dir()
    assert_identical(folder_of(tmp_path / "stopped"), folder_of(tmp_path / "fsdp"))
    for name, (config, _) in cases.items():
        root = tmp_path / f"{config.objective} {config.trainable}"
        alone = run(config, root, pytorch_weight_path=lora_start).checkpoint.path.parent
        assert_same_but_for_rounding(folder_of(tmp_path / name), alone)


def test_compiled_layers_see_the_starting_weights(paired, lora_start, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(torch, "compile", lambda layer, real=torch.compile, **_: real(layer, backend="eager"))
    config = paired.config("preference", pairs_settings=PREFERENCE, trainable="lora", num_train_steps=3)
    for name, mode in (("compiled", "default"), ("eager", None)):
        run(config, tmp_path / name, pytorch_weight_path=lora_start, compile_mode=mode)
    torch.compiler.reset()
    assert "Fast paths: compiled layers" in capsys.readouterr().err
    assert_same_but_for_rounding(folder_of(tmp_path / "compiled"), folder_of(tmp_path / "eager"))


def test_cloning_resumes_exactly_when_all_has_moved_and_refuses_what_has_changed(paired, tmp_path):
    rollouts, pairs = shutil.copytree(paired.rollouts, tmp_path / "rollouts"), tmp_path / "pairs"
    build = functools.partial(build_pairs, pool_1=ReplayBuffer.open(rollouts))
    build(pairs, settings=PairSettings(sequence_length=8, num_queries=20))
    build(tmp_path / "others", settings=PairSettings(sequence_length=8, num_queries=20, seed=1))
    config = paired.config("clone_winners", pairs_settings={"folders": [pairs]})
    run(config, tmp_path / "whole")
    run(replace(config, num_train_steps=2), tmp_path)
    with pytest.raises(SettingsError, match="labelled_pairs"):
        run(config.updated({"pairs": {"folders": [tmp_path / "others"]}}), tmp_path)

    moved = config.updated({"pairs": {"folders": [pairs.rename(tmp_path / "pairs moved")]}})
    rollouts = rollouts.rename(tmp_path / "rollouts moved")
    with pytest.raises(DatasetError, match=r"which is not there.*--pairs.datasets"):
        run(moved, tmp_path)
    # Training goes on the same with other rewards, since it reads none.
    file = rollouts / "data/chunk-000/episode_000003.parquet"
    rewrite(file, "next.reward", lambda values: values[::-1])
    run(moved.updated({"pairs": {"datasets": [rollouts]}}), tmp_path)
    assert_identical(folder_of(tmp_path), folder_of(tmp_path / "whole"))

    rewrite(file, "action", lambda values: values[::-1])
    rollouts.rename(tmp_path / "rollouts")
    with pytest.raises(DatasetError, match="episode 3 has other actions"):
        run(moved, tmp_path / "new")


def rewrite(file, column, change):
    table = pq.read_table(file)
    values = pa.array(change(table[column].to_pylist()), table[column].type)
    pq.write_table(table.set_column(table.column_names.index(column), column, values), file)


def test_mistakes_are_refused_before_a_model_is_built(paired, lora_start, tmp_path):
    with pytest.raises(SettingsError, match=r"--pairs\.folders"):
        run(small_config(paired.demos, objective="preference"), tmp_path)
    with pytest.raises(SettingsError, match="for the --pairs flags to count"):
        paired.config("flow_matching")
    for group in ("pairs", "rollouts"):
        with pytest.raises(SettingsError, match=f"--{group} flags would do nothing"):
            resolve_config(small_config(paired.demos), {group: {"demonstration_share": 0.5}})
    with pytest.raises(SettingsError, match="trained with other statistics"):
        run(paired.config("preference", data={"episodes": (0, 1, 2)}), tmp_path, pytorch_weight_path=lora_start)
    assert paired.config(None).objective_name == "clone_winners"
