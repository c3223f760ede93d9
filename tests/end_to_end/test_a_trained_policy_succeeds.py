"""Record, train and evaluate: a policy that learns from pixels here lifts the cube from starts that it has not seen."""

from dataclasses import replace

import pytest

from robostage.sim import RecordSettings, RendererError, check_renderer, record
from robostage.train import RunOptions, get_config, train
from robostage.train.evaluation import EvalSettings, evaluate

DEMONSTRATIONS, STEPS, STARTS = 100, 1000, 20


def successes(root, name, demos, steps, starts, seed=42):
    preset = get_config("pi05_tiny")
    data = replace(preset.data, repo_id=str(demos), action_column="intended_action", augment=False, held_out_share=0)
    config = replace(preset, data=data, num_train_steps=steps, save_interval=steps, seed=seed)
    run = train(config, RunOptions(name, root, device="cpu", num_workers=0, wandb_enabled=False))
    settings = EvalSettings(tasks=("lift",), starts=starts, videos=0)
    [score] = evaluate(run.checkpoint.path, settings, device="cpu", workers=0).scores()
    assert score.episodes == starts
    return score.successes


def test_a_trained_policy_succeeds_where_an_untrained_one_fails(tmp_path):
    try:
        check_renderer()
    except RendererError as error:
        pytest.skip(str(error))
    # A clumsy demonstrator shows how to recover, and `intended_action` is what it meant to do.
    clumsy = {"noise": 0.15, "twist": 25, "off_centre": 10}
    settings = RecordSettings(tasks=("lift",), episodes=DEMONSTRATIONS, image_size=64, video=False, **clumsy)
    demos = record(tmp_path / "demos", settings, workers=0)

    # One step at the start of the warm-up leaves the weights as they were drawn, and gives them the data's statistics.
    assert successes(tmp_path, "untrained", demos, 1, STARTS // 2) <= 1
    assert successes(tmp_path, "trained", demos, STEPS, STARTS) >= STARTS // 2
