"""What a sweep is asked to do."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from robostage.core.errors import SettingsError, choices_hint

STAGES = ("all", "norm", "train")
TRAIN_MODES = ("resume", "overwrite", "skip-existing", "fail-if-exists")
DEFAULT_CONFIG = "pi05_libero_various_speed_all"
DEFAULT_LOG_DIR = Path("logs/online_sliding_ablations")


@dataclass(frozen=True)
class AblationSettings:
    """The flags of `robostage train ablate`. None leaves a value to the config, or to the machine.

    `data` holds `DataConfig` fields, which reach both the statistics and the trainer.
    """

    data_root: Path | None = None
    pi05_base: Path | None = None
    project_root: Path = Path()
    train_config: str = DEFAULT_CONFIG
    only: tuple[str, ...] | None = None
    exclude: tuple[str, ...] | None = None
    include_shared_norm_controls: bool = False
    stage: str = "all"
    force_norm: bool = False
    train_mode: str = "resume"
    dry_run: bool = False
    num_gpus: int | None = None
    cuda_devices: tuple[str, ...] | None = None
    device: str | None = None
    tokenizer: str | None = None
    seed: int | None = None
    batch_size: int | None = None
    num_workers: int | None = None
    num_train_steps: int | None = None
    log_interval: int | None = None
    save_interval: int | None = None
    compile_mode: str | None = None
    log_dir: Path = DEFAULT_LOG_DIR
    wandb: bool = True
    keep_wandb_env: bool = False
    wandb_service_wait: int | None = None
    extra_train_args: tuple[str, ...] = ()
    data: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        # Commands are printed to be pasted anywhere, and the manifest is read from anywhere.
        for name in ("data_root", "pi05_base", "project_root"):
            if (path := getattr(self, name)) is not None:
                object.__setattr__(self, name, Path(path).expanduser().absolute())
        object.__setattr__(self, "log_dir", self.project_root / Path(self.log_dir).expanduser())
        for flag, value, choices in (("--stage", self.stage, STAGES), ("--train-mode", self.train_mode, TRAIN_MODES)):
            if value not in choices:
                raise SettingsError(f"{flag} is {value!r}.", choices_hint(value, choices))
        if self.num_gpus is not None and self.num_gpus < 1:
            raise SettingsError(
                f"--num-gpus is {self.num_gpus}.", "It must be 1 or more; for the CPU, add --device cpu."
            )
        if self.cuda_devices and (self.num_gpus or 0) > len(self.cuda_devices):
            raise SettingsError(
                f"--num-gpus is {self.num_gpus}, and --cuda-devices lists {len(self.cuda_devices)}.",
                "List more devices, or drop --num-gpus.",
            )
