"""lerobot asks here for processors only when it has no exported folder, which is to say when it trains."""

from typing import Any, NoReturn

from lerobot_policy_robostage.configuration_robostage import RobostageConfig, refuse_training


def make_robostage_pre_post_processors(config: RobostageConfig, dataset_stats: Any = None) -> NoReturn:
    refuse_training()
