"""Where and how one launch runs. None of this changes what is learned, so checkpoints do not record it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from robostage.core.devices import usable_cores
from robostage.core.errors import SettingsError
from robostage.core.settings import Settings, setting

type CompileMode = Literal["auto", "default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs"]

_MOST_WORKERS = 8


@dataclass(frozen=True)
class RunOptions(Settings):
    """The run's folder is `checkpoints/<config>/<exp_name>` under `project_root`. None suits the machine."""

    exp_name: str
    project_root: Path = setting(Path(), "Holds assets/ and checkpoints/.")
    pytorch_weight_path: Path | None = setting(None, "Base weights: openpi's or lerobot's folder, or an earlier run.")
    tokenizer: str | None = setting(None, "PaliGemma's tokenizer.model.", shown_default="the weights', else the Hub's")
    overwrite: bool = setting(False, "Delete the run's checkpoints first; never on a restart.")
    device: Literal["auto", "cpu", "cuda"] = setting("auto", "A full-size model takes a CPU only if told.")
    strategy: Literal["auto", "ddp", "fsdp"] = setting("auto", "auto shards a full-size model that is trained whole.")
    gradient_accumulation: int | None = setting(
        None, "Micro-batches in each process's share of a batch.", at_least=1, shown_default="as few as fit"
    )
    activation_checkpointing: bool | None = setting(
        None, "Compute each layer again for the backward pass.", shown_default="where memory is short"
    )
    compile_mode: CompileMode | None = setting(
        "auto",
        "torch.compile's mode. auto compiles a full-size model on a GPU.",
        flags=["--model.pytorch-compile-mode"],
    )
    num_workers: int | None = setting(
        None, "Loader threads in each process.", at_least=0, at_most=1024, shown_default="by the cores"
    )
    keep_checkpoints: int = setting(3, "How many checkpoints stay; 0 is all.", at_least=0)
    wandb_enabled: bool = setting(True, "With no login, wandb logs offline.")
    project_name: str = setting("robostage", "The wandb project.")
    fast_paths: bool = setting(True, "Without them, the step is plain and eager.")
    fit_warmup: bool = True
    """Whether the preset's own warm-up shrinks to fit a short new run. Choosing a warm-up turns this off."""
    chosen_settings: tuple[str, ...] | None = None
    """The model's and the data's settings that flags or a file gave, which a published base does not replace."""

    def __post_init__(self) -> None:
        if self.compile_mode == "None":
            object.__setattr__(self, "compile_mode", None)
        super().__post_init__()
        for name in ("project_root", "pytorch_weight_path"):
            if (path := getattr(self, name)) is not None:
                object.__setattr__(self, name, path.expanduser().absolute())
        if self.exp_name.strip() in ("", ".", "..") or "/" in self.exp_name:
            raise SettingsError(f"--exp-name is {self.exp_name!r}.", "It must be the name of one folder, not a path.")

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
