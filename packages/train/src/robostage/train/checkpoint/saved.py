"""One saved step, ours or a published one."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from robostage.core.files import read_json, write_json
from robostage.core.fingerprints import file_fingerprint, fingerprint
from robostage.core.outputs import check_version
from robostage.core.recorded_policy import RecordedPolicy
from robostage.core.robot.description import Robot
from robostage.train.checkpoint import migrations
from robostage.train.checkpoint.files import (
    CALIBRATION_FILE,
    DESCRIPTION_FILE,
    FORMAT_VERSION,
    STATISTICS_FILE,
    TOKENIZER_FOLDER,
    CheckpointError,
    saved_steps,
)
from robostage.train.checkpoint.from_lerobot import read_lerobot
from robostage.train.checkpoint.from_openpi import read_openpi
from robostage.train.checkpoint.published import Published, tokenizer_beside
from robostage.train.configs import TrainConfig
from robostage.train.model.config import PRUNED_REMEDY, WEIGHTS_FILE
from robostage.train.tokenizer import Tokenizer, load_tokenizer

if TYPE_CHECKING:
    import torch

    from robostage.train.data import Demonstrations, Statistics
    from robostage.train.model import BaseWeights, Model
    from robostage.train.tracks import CalibrationSet


NO_STATISTICS = (
    "openpi's converter usually leaves assets/ behind, so if this is a fine-tuned policy such as pi05_libero, copy "
    "that folder into it from the JAX checkpoint."
)


@dataclass(frozen=True)
class Checkpoint:
    """One saved step. It needs nothing outside its folder but the run's frozen weights, if there are any."""

    path: Path
    step: int
    config: TrainConfig
    identity: Mapping[str, Any]
    """The settings, and digests of the data and the base weights, that a resumed run must match."""
    run_id: str
    """The same for all steps of a run, and new when the run is overwritten."""
    prompts: tuple[str, ...]
    """The dataset's distinct task texts."""
    camera_sizes: Mapping[str, tuple[int, int]]
    """The height and width that each camera has in the dataset."""
    published: Published | None = None
    """What was read from openpi's or lerobot's files. Such a folder is at step 0, with no identity and no prompts."""
    tokenizer_file: Path | None = None
    """A tokenizer to use in place of the folder's."""
    from_first_release: bool = False

    @classmethod
    def open(cls, path: str | Path, *, tokenizer: str | Path | None = None) -> Self:
        """Read a step's folder, the newest step of a run's folder, or a policy that openpi or lerobot fine-tuned."""
        path = Path(path).expanduser().absolute()
        if steps := saved_steps(path):
            path /= str(steps[-1])
        opened = cls.open_published(path) or cls._open_own(path)
        return opened if tokenizer is None else replace(opened, tokenizer_file=Path(tokenizer).expanduser())

    @classmethod
    def newest(cls, run_dir: Path) -> Self | None:
        return cls.open(run_dir) if saved_steps(run_dir) else None

    @classmethod
    def open_published(cls, path: Path) -> Self | None:
        """The policy in openpi's or lerobot's folder. Anything else gives None, and so does a base like pi05_base."""
        if (path / DESCRIPTION_FILE).exists() or not (path / WEIGHTS_FILE).is_file():
            return None
        published = read_lerobot(path) or read_openpi(path)
        if published is None:
            return None
        run_id = fingerprint([published.config.to_dict(), published.statistics.to_dict()])[:12]
        return cls(path, 0, published.config, {}, run_id, (), published.camera_sizes, published)

    @classmethod
    def _open_own(cls, path: Path) -> Self:
        file = path / DESCRIPTION_FILE
        if not file.is_file() and (path / WEIGHTS_FILE).is_file():
            raise CheckpointError(
                f"{path} holds no checkpoint: it has weights, but no {DESCRIPTION_FILE} and no one robot's statistics.",
                f"A base such as pi05_base must be fine-tuned first, with --pytorch-weight-path. {NO_STATISTICS}",
            )
        if not file.is_file():
            raise CheckpointError(
                f"{path} holds no checkpoint." if path.exists() else f"The checkpoint {path} does not exist.",
                "Give checkpoints/<config>/<run name>, or one of the steps in it; `robostage train run` writes them. "
                f"Of openpi's or lerobot's, give the folder that has {WEIGHTS_FILE}.",
            )
        description = read_json(file)
        try:
            check_version(file, description["format_version"], FORMAT_VERSION, CheckpointError)
            description = migrations.checkpoint_description(description)
            return cls(
                path=path,
                step=description["step"],
                config=TrainConfig.from_dict(description["config"]),
                identity=description["identity"],
                run_id=description["run_id"],
                prompts=tuple(description["prompts"]),
                camera_sizes={name: (height, width) for name, (height, width) in description["camera_sizes"].items()},
                from_first_release=description["from_first_release"],
            )
        except (KeyError, TypeError, AttributeError) as error:
            raise CheckpointError(f"{file} is damaged: {error!r}.", "Restore it, or use another step.") from error

    @property
    def run_name(self) -> str:
        if self.published:
            # Their trainers write <run>/checkpoints/<step>/pretrained_model and <run>/<step>.
            parts = [part for part in self.path.parts if part not in ("checkpoints", "pretrained_model")]
            return "-".join(parts[1:][-2:]) if parts[-1].isdecimal() or parts[-1] == "last" else parts[-1].strip("/")
        return self.path.parent.name if self.path.name.isdecimal() else self.path.name

    @property
    def project_root(self) -> Path | None:
        """The project that holds this step, unless it is published or was copied out of its run."""
        is_step = not self.published and self.path.name.isdecimal() and len(self.path.parents) > 3
        return self.path.parents[3] if is_step and self.path.parents[2].name == "checkpoints" else None

    @property
    def weights_path(self) -> Path:
        return self.path / WEIGHTS_FILE

    @property
    def norm_stats_path(self) -> Path:
        return self.path / STATISTICS_FILE

    @property
    def tokenizer_path(self) -> Path:
        return self.path / TOKENIZER_FOLDER

    @property
    def controller(self) -> str | None:
        """The range of actions that the policy was trained for: "stock" or "widened". Only seven deltas have one."""
        return self.config.controller

    @property
    def recorded(self) -> RecordedPolicy:
        """How a recording of its rollouts names it."""
        return RecordedPolicy(self.run_name, self.run_id, self.step)

    @property
    def eval_speeds(self) -> tuple[float, ...]:
        return self.config.eval_speeds

    @property
    def stand_in(self) -> bool:
        """Whether this is the tiny model and not PI0.5."""
        return self.config.model.is_stand_in

    def describe(self) -> str:
        """How the policy reads an observation and what it gives, in words."""
        model, data, statistics = self.config.model, self.config.data, self.statistics()
        state = "no state in the prompt"
        if model.state_input:
            padding = f", padded to {data.prompt_state_width} numbers" if data.prompt_state_width else ""
            state = f"the state in the prompt, normalised by {statistics.state.method}{padding}"
        relative = ", relative to the state" if data.relative_actions else ""
        return (
            f"the cameras {', '.join(data.cameras or ())}, with {data.image_resize}'s resize; {state}; chunks of "
            f"{model.action_horizon} actions{relative}, normalised by {statistics.actions.method}; "
            f"{model.sampling_steps} flow steps"
        )

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError as error:
            raise CheckpointError(f"{self.path} was deleted while it was being read.", PRUNED_REMEDY) from error

    def fingerprints(self) -> dict[str, str]:
        """Digests of the files that decide what the policy does."""
        with self._reading():
            if self.published:
                return {"weights": file_fingerprint(self.weights_path), "statistics": self.run_id}
            return {
                "weights": file_fingerprint(self.weights_path),
                "statistics": file_fingerprint(self.norm_stats_path),
            }

    def statistics(self) -> "Statistics":
        from robostage.train.data import Statistics

        return self.published.statistics if self.published else Statistics.load(self.norm_stats_path)

    def robot(self, *, measure: bool = False, dataset: str | Path | None = None) -> Robot:
        """The robot with its ranges and steps, which a published policy and earlier releases did not record.

        They are then estimated or, with `measure`, taken from the demonstrations if those can be read.
        """
        from robostage.train.checkpoint.estimate import estimated_robot

        robot, trained_on = self.config.data.robot, self.identity.get("dataset")
        if robot is not None and robot.motions and not robot.is_estimate:
            return robot
        if (
            measure
            and trained_on
            and (robot := migrations.measured_again(self.config.data, trained_on["states_and_actions"], dataset))
        ):
            return robot
        return estimated_robot(
            self.config, self.statistics(), trained_on and trained_on["frames"] / trained_on["episodes"]
        )

    def tokenizer(self) -> Tokenizer:
        own = tokenizer_beside(self.path) if self.published else self.tokenizer_path
        return load_tokenizer(self.config.model, self.tokenizer_file or own)

    def calibrations(self) -> "CalibrationSet | None":
        """The cameras that the dataset's points were labelled with, where that is known."""
        from robostage.train.tracks import CalibrationSet

        path = self.path / CALIBRATION_FILE
        return CalibrationSet.from_json(read_json(path), path) if path.exists() else None

    def weights(self) -> "BaseWeights":
        """The weights to use, checked as far as their header goes."""
        from robostage.train.model import check_base_weights

        if not self.weights_path.is_file():
            raise CheckpointError(f"{self.weights_path} is missing.", PRUNED_REMEDY)
        with self._reading():
            weights = check_base_weights(self.config.model, self.weights_path)
        if weights.fresh:
            raise CheckpointError(
                f"{self.weights_path} lacks {', '.join(weights.fresh)}.", "Restore it, or use another step."
            )
        return weights

    def load_model(self, device: "torch.device | str" = "cpu", dtype: "torch.dtype | None" = None) -> "Model":
        """The model with the weights to use, in float32 unless told otherwise. LoRA's adapters are merged."""
        from robostage.train.model.weights import empty_model, fill_weights

        return fill_weights(empty_model(self.config.model).to(dtype=dtype), self.weights(), device=device).eval()


def write_description(
    folder: Path,
    step: int,
    *,
    config: TrainConfig,
    identity: Mapping[str, Any],
    run_id: str,
    demos: "Demonstrations",
    statistics: "Statistics",
    tokenizer: Tokenizer,
    calibrations: "CalibrationSet | None",
) -> None:
    """Write all of a checkpoint but its tensors."""
    statistics.save(folder / STATISTICS_FILE)
    tokenizer.save(folder / TOKENIZER_FOLDER)
    if calibrations is not None:
        write_json(folder / CALIBRATION_FILE, calibrations.to_json())
    description = {
        "format_version": FORMAT_VERSION,
        "step": step,
        "stand_in": config.model.is_stand_in,
        "controller": config.controller,
        "weights": "live" if config.ema_decay is None else "ema",
        "run_id": run_id,
        "prompts": sorted({episode.prompt for episode in demos.episodes}),
        "camera_sizes": {name: list(map(int, demos.source.cameras[name])) for name in demos.config.cameras or ()},
        "config": config.to_dict(),
        "identity": identity,
    }
    write_json(folder / DESCRIPTION_FILE, description)
