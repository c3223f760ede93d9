"""How pairs are drawn, labelled and kept. Importing this is cheap."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from robostage.core.devices import require_device_name
from robostage.core.errors import SettingsError, choices_hint
from robostage.core.settings import Settings, setting

NAMED_ENCODERS = ("imagenet_resnet18", "r3m_resnet18", "vip_resnet50", "liv_resnet50")
TIMM_PREFIX = "timm:"
COMMAND_ENCODER = "timm:resnet18.a1_in1k"
OBJECT_MODEL = "vit_small_patch14_reg4_dinov2.lvd142m"
DEFAULT_KEEP = 0.5
MOST_FRAMES = 20_000  # the most frames of one video that are encoded
PUBLISHED_MARGIN = 0.6


def camera_names(camera: str | None) -> tuple[str, ...]:
    return tuple(dict.fromkeys(name.strip() for name in (camera or "").split(",") if name.strip()))


@dataclass(frozen=True)
class PairSettings(Settings):
    """With neither `keep` nor `seg_margin`, votes from rewards keep every pair, and votes from video keep half."""

    sequence_length: int = setting(32, "Steps in a segment.", at_least=1)
    num_queries: int = setting(5000, "Pairs to draw.", at_least=1, at_most=10_000_000)
    gamma: float = setting(0.999, "The discount within a segment.", at_least=0, at_most=1)
    seed: int = setting(42, "Seeds the drawing of pairs.")
    val_ratio_data1: float = setting(0.0, "The share of pool 1, from its end, to hold out.", at_least=0, at_most=1)
    val_ratio_data2: float = setting(0.0, "The same for pool 2.", at_least=0, at_most=1)
    same_task: bool = setting(True, "Pair, and choose references, within a task.", flags=["--same-task/--any-task"])
    keep: float | None = setting(None, "Keep this share, widest gap first. From video: 0.5.", above=0, at_most=1)
    seg_margin: float | None = setting(None, "In place of --keep: keep pairs with a gap above this.", at_least=0)
    min_progress: float | None = setting(None, "Drop pairs with both scores under this. With a margin: 0.")
    reward_target: Literal["gain", "level"] | None = setting(
        None, "For votes from rewards: the reward gained, or the discounted return.", shown_default="level"
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.keep is not None and self.seg_margin is not None:
            raise SettingsError("--keep and --seg-margin are two ways to choose the pairs.", "Give only one of them.")


@dataclass(frozen=True)
class VideoSettings(Settings):
    """How votes are made from video. `device` and `cache_dir` do not change the labels."""

    scorer: str = setting("progress", "How frames become progress, such as progress, learned, orca or dtw.")
    target: Literal["gain", "level"] = setting("gain", "Prefer the segment that advances more, or is further along.")
    feature_extractor: str = setting(
        "r3m_resnet18", f"{', '.join(NAMED_ENCODERS)} or timm:<name>.", shown_default=COMMAND_ENCODER
    )
    encoder_weights: Path | str | None = setting(None, "A local file with that encoder's weights.")
    camera: str | None = setting(
        None, "The camera to score, or several as a,b. Default: videos beside the dataset, else the agent view."
    )
    context_num: int = setting(3, "Frames that are matched at once.", at_least=1)
    n_demos_for_preference: int = setting(10, "References for a task.", at_least=1)
    published: bool = setting(False, f"Label as PGPG's code does: its quirks, orca, a margin of {PUBLISHED_MARGIN}.")
    device: str = setting("auto", "auto, cpu or cuda:<number>.", flags=["--device", "--gpu-device"])
    cache_dir: Path | str | None = setting(None, "Where features are kept. Default: ~/.cache/robostage/pbrl.")
    frame_stride: int = setting(1, "Encode every nth frame and the last, and interpolate between them.", at_least=1)
    frame_size: int | None = setting(None, "Shrink frames to this shorter side before encoding.", at_least=32)
    screen_references: bool = setting(True)  # whether an episode that ends unlike the others is passed over

    @property
    def cameras(self) -> tuple[str, ...]:
        return camera_names(self.camera)

    @property
    def screens_references(self) -> bool:
        return self.screen_references and not self.published

    def __post_init__(self) -> None:
        from robostage.pbrl.scorers import SCORERS  # not at the top, since it imports numpy and scipy

        super().__post_init__()
        require_device_name(self.device)
        if self.scorer not in SCORERS:
            raise SettingsError(f"--scorer is {self.scorer!r}.", choices_hint(self.scorer, SCORERS))
        if (name := self.feature_extractor) not in NAMED_ENCODERS and not name.startswith(TIMM_PREFIX):
            known = (*NAMED_ENCODERS, f"{TIMM_PREFIX}<name>")
            raise SettingsError(f"--feature-extractor is {name!r}.", choices_hint(name, known))
