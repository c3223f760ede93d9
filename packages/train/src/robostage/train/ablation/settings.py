"""What a sweep is asked to do."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from robostage.core.hub import is_hub_name
from robostage.core.settings import Settings, setting
from robostage.train.data.config import ONE_DATASET


@dataclass(frozen=True)
class AblationSettings(Settings):
    """The flags of `robostage train ablate`. None leaves a value to the config, or to the machine.

    `config` and `options` change any setting of every experiment's `TrainConfig` and `RunOptions`, and `data` any of
    its `DataConfig`. A field here that has the name of one of those settings is a shorthand for it.
    """

    data_root: Path | None = setting(None, "The dataset.", flag_type=ONE_DATASET, shown_default="the bundled sample")
    pi05_base: Path | None = setting(None, "Base weights in openpi's or lerobot's layout, needed only to train.")
    project_root: Path = setting(Path(), "Holds assets/, checkpoints/ and logs/.")
    train_config: str = setting(
        "pi05_libero_various_speed_all",
        "A preset, such as pi05_tiny for a CPU; a config or study file; or auto, for the preset that suits the data.",
        flags=["--train-config", "--study"],
    )
    only: tuple[str, ...] | None = setting(
        None, "Experiments to run, such as range_base,range_wide.", shown_default="all"
    )
    exclude: tuple[str, ...] | None = setting(None, "Experiments to leave out.")
    include_shared_norm_controls: bool = setting(False, "Add the three that share range_wide's statistics.")
    stage: Literal["all", "norm", "train"] = setting("all", "Statistics, training, or both.")
    force_norm: bool = setting(False, "Compute statistics again even where they exist.")
    train_mode: Literal["resume", "overwrite", "skip-existing", "fail-if-exists"] = setting(
        "resume", "What to do with an existing run."
    )
    dry_run: bool = setting(False, "Print the commands and write nothing.")
    num_gpus: int | None = setting(
        None, "Processes to start, on the CPU if there is no GPU.", at_least=1, shown_default="all GPUs, or 1"
    )
    cuda_devices: tuple[str, ...] | None = setting(None, "The GPUs to use, such as 0,1,2,3.")
    device: str | None = None
    tokenizer: str | None = None
    seed: int | None = None
    batch_size: int | None = None
    num_workers: int | None = None
    num_train_steps: int | None = None
    log_interval: int | None = None
    save_interval: int | None = None
    compile_mode: str | None = None
    log_dir: Path = setting(Path("logs/online_sliding_ablations"), "Under the project root, unless it is absolute.")
    wandb: bool = setting(True, "With no login, wandb logs offline.")
    keep_wandb_env: bool = setting(False, "Let the trainer see WANDB_API_KEY and WANDB_API_KEY_FILE.")
    wandb_service_wait: int | None = setting(None, "WANDB__SERVICE_WAIT, in seconds.", at_least=1, shown_default="300")
    extra_train_args: tuple[str, ...] = ()
    data: Mapping[str, Any] = field(default_factory=dict)
    config: Mapping[str, Any] = field(default_factory=dict)
    options: Mapping[str, Any] = field(default_factory=dict)
    seeds: tuple[int, ...] | None = setting(
        None, "Train each experiment once for each, as <run>_seed<N>.", at_least=0, shown_default="the study's"
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        # Commands are printed to be pasted anywhere, and the manifest is read from anywhere.
        for name in ("data_root", "pi05_base", "project_root"):
            if (path := getattr(self, name)) is not None and not (name == "data_root" and is_hub_name(path)):
                object.__setattr__(self, name, path.expanduser().absolute())
        object.__setattr__(self, "log_dir", self.project_root / self.log_dir.expanduser())
        fits = not self.cuda_devices or (self.num_gpus or 0) <= len(self.cuda_devices)
        self.require("num_gpus", fits, "no more than --cuda-devices lists")
