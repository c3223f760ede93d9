"""Where and how one launch runs. None of this changes what is learned, so checkpoints do not record it."""

from dataclasses import dataclass
from pathlib import Path

from robostage.core.devices import usable_cores
from robostage.core.errors import SettingsError, choices_hint

DEVICES = ("auto", "cpu", "cuda")
STRATEGIES = ("auto", "ddp", "fsdp")
COMPILE_MODES = ("auto", "default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs")

_MOST_WORKERS = 8


@dataclass(frozen=True)
class RunOptions:
    """The settings of a launch. None is chosen to suit the machine.

    Attributes:
        exp_name: The run's folder is `checkpoints/<config>/<exp_name>` under `project_root`.
        pytorch_weight_path: Base weights in openpi's or lerobot's layout, or a checkpoint or run of ours.
        tokenizer: PaliGemma's tokenizer file, or its folder.
        overwrite: Delete the run's checkpoints first. Otherwise the run resumes from the newest.
        strategy: "ddp" keeps everything on each device, and "fsdp" shards it.
        gradient_accumulation: The number of pieces into which each process cuts its share of a batch.
        keep_checkpoints: How many steps stay on disk; 0 is all.
    """

    exp_name: str
    project_root: Path = Path()
    pytorch_weight_path: Path | None = None
    tokenizer: str | None = None
    overwrite: bool = False
    device: str = "auto"
    strategy: str = "auto"
    gradient_accumulation: int | None = None
    activation_checkpointing: bool | None = None
    compile_mode: str | None = "auto"
    num_workers: int | None = None
    keep_checkpoints: int = 3
    wandb_enabled: bool = True
    project_name: str = "robostage"
    fast_paths: bool = True
    fit_warmup: bool = True

    def __post_init__(self) -> None:
        for name in ("project_root", "pytorch_weight_path"):
            if (path := getattr(self, name)) is not None:
                object.__setattr__(self, name, Path(path).expanduser().absolute())
        if self.exp_name.strip() in ("", ".", "..") or "/" in self.exp_name:
            raise SettingsError(f"--exp-name is {self.exp_name!r}.", "It must be the name of one folder, not a path.")
        for flag, value, choices in (
            ("--device", self.device, DEVICES),
            ("--strategy", self.strategy, STRATEGIES),
            ("--model.pytorch-compile-mode", self.compile_mode or "None", ("None", *COMPILE_MODES)),
        ):
            if value not in choices:
                raise SettingsError(f"{flag} is {value!r}.", choices_hint(value, choices))
        if self.compile_mode == "None":
            object.__setattr__(self, "compile_mode", None)
        for name, least in (("gradient_accumulation", 1), ("num_workers", 0), ("keep_checkpoints", 0)):
            if (count := getattr(self, name)) is not None and count < least:
                raise SettingsError(f"--{name.replace('_', '-')} is {count}.", f"It must be {least} or more.")

    def chosen_compile_mode(self, *, worth_it: bool) -> str | None:
        if self.compile_mode != "auto":
            return self.compile_mode
        return "default" if worth_it and self.fast_paths else None

    def loader_workers(self, *, on_gpu: bool, processes: int) -> int:
        """Loader threads for each of a node's `processes`."""
        if self.num_workers is not None:
            return self.num_workers
        # On a CPU the model's own threads take every core, and one more is enough to keep a batch ready.
        return min(max(usable_cores() // processes - 1, 1), _MOST_WORKERS) if on_gpu else 1
