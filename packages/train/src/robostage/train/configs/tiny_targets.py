"""What `pi05_tiny` changes about itself to learn a real arm's joint targets.

The preset was chosen on hundreds of scripted demonstrations of deltas. On a few dozen human ones, its samples stray
further from the true chunk than holding still does, so there it predicts the median chunk instead.
"""

from robostage.train.configs.options import RunOptions
from robostage.train.configs.presets import preset
from robostage.train.configs.resolve import is_chosen, with_unchosen
from robostage.train.configs.settings import TrainConfig

_TINY = "pi05_tiny"
_CHANGES = {
    "model": {
        "time_alpha": 50.0,
        "sampling_steps": 1,
        "error": "absolute",
        "speed_integration": "modulation",
        "vision": {"reads_numbers": True},
    },
    "data": {"augment": False, "relative_fingers": True},
    "num_train_steps": 1000,
}
# These are right only together, so a user who chooses any of them keeps the preset's flow.
_OF_THE_FLOW = ("model.time_alpha", "model.sampling_steps", "model.error")
_OTHERS = ("model.speed_integration", "model.vision", "data.augment", "data.relative_fingers")


def fitted_to_targets(config: TrainConfig, options: RunOptions) -> TrainConfig:
    """`config` for a new run on relative targets. Any other preset, and whatever the user chose, stays as it is."""
    if config.preset_name != _TINY:
        return config
    fitted = preset(_TINY).updated(_CHANGES)
    keeps_flow = any(is_chosen(name, config, options) for name in (*_OF_THE_FLOW, "model.prediction"))
    return with_unchosen(fitted, (*_OTHERS, "num_train_steps", *(() if keeps_flow else _OF_THE_FLOW)), config, options)


def fitted_like(earlier: TrainConfig, config: TrainConfig, options: RunOptions, *, resumes: bool) -> TrainConfig:
    """`config` for a run that goes on from the weights of `earlier`, which may or may not have been fitted."""
    if config.preset_name == earlier.preset_name == _TINY and earlier.data.relative_actions:
        names = (*_OTHERS, *_OF_THE_FLOW, *(["num_train_steps"] if resumes else []))
        return with_unchosen(earlier, names, config, options)
    return config
