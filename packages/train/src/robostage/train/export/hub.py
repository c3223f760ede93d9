"""Pushing an exported checkpoint to the Hugging Face Hub, with a model card."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import httpx
from huggingface_hub import CommitOperationAdd, HfApi, ModelCardData
from huggingface_hub.errors import HfHubHTTPError, HFValidationError, OfflineModeIsEnabled, RepositoryNotFoundError

from robostage.core.errors import RobostageError, abridge
from robostage.core.files import read_json, write_json, write_text
from robostage.core.fingerprints import file_fingerprint, to_jsonable
from robostage.core.outputs import read_versioned
from robostage.core.progress import say
from robostage.train.checkpoint import Checkpoint, read_metrics
from robostage.train.export.folder import export_checkpoint
from robostage.train.model.config import STAND_IN

__all__ = ["HubError", "export_to_hub"]

_CARD_FILE, _PREPROCESSOR_FILE = "README.md", "policy_preprocessor.json"
_TOKENIZER_FOLDER = "tokenizer"
_MOST_PROMPTS = 20
_RECORD_FILE, _RECORD_VERSION = ".push.json", 1
_MAY_NAME_PATHS = ("checkpoint.json", "norm_stats.json", "robostage.json", "tokenizer_config.json")
_PATH_KEYS = ("repo_id", "extra_repo_ids", "robot_file", "folders", "datasets", "name_or_path")


class HubError(RobostageError):
    """The Hub cannot be reached, or refuses."""


def export_to_hub(
    checkpoint: str | Path,
    out: str | Path,
    repo_id: str,
    *,
    private: bool = True,
    **export: Any,
) -> str:
    """Export to `out` as `export_checkpoint` does, push that folder in one commit, and return the repository's URL.

    After a failed push, the same call keeps the finished export. Only the export's own files go up, without any local
    path. With `private`, a repository that is public is refused.
    """
    opened, out, api = Checkpoint.open(checkpoint), Path(out).expanduser().resolve(), HfApi()
    with _explained(repo_id):  # a refusal should not cost an export of several gigabytes
        user = api.whoami()["name"]
        repo_id = repo_id if "/" in repo_id else f"{user}/{repo_id}"
        with suppress(RepositoryNotFoundError):
            _check_visibility(api, repo_id, private=private)
    names = _exported_files(opened, out, export)
    with _explained(repo_id, f" The export is complete in {out}, and the same command pushes it again."):
        repository = api.create_repo(repo_id, private=private, exist_ok=True)
        is_private = _check_visibility(api, repository.repo_id, private=private)  # it may have been made meanwhile
        message = f"Add {opened.config.name} at step {opened.step}"
        api.create_commit(repository.repo_id, list(_files(out, names, repository.repo_id)), commit_message=message)
    if is_private and not private:
        say(f"{repo_id} was private already, and stays so. Its settings on the Hub make it public.")
    return str(repository)


def _check_visibility(api: HfApi, repo_id: str, *, private: bool) -> bool:
    """Whether the repository is private."""
    is_private = api.model_info(repo_id).private is True
    if private and not is_private:
        raise HubError(
            f"Nothing was pushed: {repo_id} exists and is public.",
            "Choose another name, make it private on the Hub, or give --public to publish the policy there.",
        )
    return is_private


def _exported_files(checkpoint: Checkpoint, out: Path, export: dict[str, Any]) -> list[str]:
    """Export, unless an earlier call has. Either way, the files are as they were written, but for the card."""
    request = to_jsonable({"run_id": checkpoint.run_id, "step": checkpoint.step, **export})
    record = read_versioned(out / _RECORD_FILE, _RECORD_VERSION) if (out / _RECORD_FILE).is_file() else {}
    if record.get("request") != request:
        export_checkpoint(checkpoint.path, out, **export)
        files = {file.relative_to(out).as_posix(): file_fingerprint(file) for file in out.rglob("*") if file.is_file()}
        write_text(out / _CARD_FILE, model_card(checkpoint, export.get("format", "lerobot")))
        write_json(out / _RECORD_FILE, {"format_version": _RECORD_VERSION, "request": request, "files": files})
        return sorted([*files, _CARD_FILE])
    names = sorted([*record["files"], _CARD_FILE])
    missing = [name for name in names if not (out / name).is_file()]
    if changed := missing or [name for name, saved in record["files"].items() if file_fingerprint(out / name) != saved]:
        raise HubError(
            f"Nothing was pushed: in {out}, these files of the export are missing or changed:{abridge(changed)}",
            "Export to a new folder.",
        )
    say(f"{out} is already exported, so it is pushed as it is.")
    return names


def model_card(checkpoint: Checkpoint, format: str) -> str:
    """What a stranger needs to use the policy, from what the checkpoint records. It names no path."""
    config, data = checkpoint.config, checkpoint.config.data
    header = ModelCardData(
        pipeline_tag="robotics",
        library_name=None if format == "openpi" else "lerobot",
        license=None if checkpoint.stand_in else "gemma",
        tags=["robotics", "pi05", "robostage"],
    )
    parts = data.robot.describe() if data.robot and data.robot.parts else data.action_space or "not described"
    losses = [line for line in read_metrics(checkpoint.path.parent) if line.get("step") == checkpoint.step]
    facts = {
        "Layout": format,
        "Config": f"{config.preset_name}, training {config.trainable}",
        "Steps": f"{checkpoint.step}, in batches of {config.batch_size}, with seed {config.seed}",
        "Data": "{episodes} episodes, {frames} frames".format_map(checkpoint.identity["dataset"]),
        "Rate": f"{data.robot.fps:g} steps a second" if data.robot and data.robot.fps else None,
        "Cameras": ", ".join(data.cameras or ()),
        "Actions": f"{config.model.action_horizon} steps of {parts}",
        "Targets": "relative to the state" if data.relative_actions else None,
        "Controller": config.controller,
        "Speeds": f"{data.describe_speeds()}; told by {config.model.speed_integration}",
        "Held-out loss": next((f"{line['held_out_loss']:.4g}" for line in losses if "held_out_loss" in line), None),
    }
    what = f"This is {STAND_IN}. It was" if checkpoint.stand_in else "This policy was"
    lines = [f"---\n{header.to_yaml()}\n---", "", f"# {_code(config.name)}", "", f"{what} trained with robostage.", ""]
    lines += [f"- {name}: {_code(value)}" for name, value in facts.items() if value]
    if config.model.speed_integration == "text":
        example = checkpoint.tokenizer().prompt("<task>", max(data.speeds))
        lines += ["", f"The prompt carries the speed: {_code(example)}"]
    prompts = [prompt for prompt in checkpoint.prompts if prompt.strip()]
    if prompts:
        more = [f"- and {len(prompts) - _MOST_PROMPTS} more"] if len(prompts) > _MOST_PROMPTS else []
        lines += ["", "## Tasks", "", *(f"- {_code(prompt)}" for prompt in prompts[:_MOST_PROMPTS]), *more]
    lines += ["", "## Limits", "", "This card reports no evaluation. Other robots, tasks and speeds were not trained."]
    return "\n".join(lines) + "\n"


def _code(text: str) -> str:
    """A code span, in which Markdown leaves users' text as it is."""
    return "`{}`".format(" ".join(text.replace("`", "'").split()))


def _files(folder: Path, names: list[str], repo_id: str) -> Iterator[CommitOperationAdd]:
    """lerobot's preprocessor names its tokenizer by a path. On the Hub that must be the top of the repository."""
    contents: dict[str, Path | bytes] = {name: folder / name for name in names}
    for name in (name for name in names if Path(name).name in _MAY_NAME_PATHS):
        contents[name] = json.dumps(_without_paths(read_json(folder / name)), indent=2).encode()
    pipeline = read_json(folder / _PREPROCESSOR_FILE) if _PREPROCESSOR_FILE in contents else {"steps": []}
    for step in pipeline["steps"]:
        if "tokenizer_name" in step["config"]:
            step["config"]["tokenizer_name"] = repo_id
            contents = {name.removeprefix(f"{_TOKENIZER_FOLDER}/"): content for name, content in contents.items()}
            contents[_PREPROCESSOR_FILE] = json.dumps(pipeline, indent=2).encode()
    return (CommitOperationAdd(name, content) for name, content in contents.items())


def _without_paths(value: Any, key: str = "") -> Any:
    """A path keeps only its last name. It cannot be null, which as a dataset means the bundled sample."""
    if isinstance(value, dict):
        return {name: _without_paths(each, name) for name, each in value.items()}
    if isinstance(value, list):
        return [_without_paths(each, key) for each in value]
    return Path(value).name if isinstance(value, str) and key in _PATH_KEYS else value


@contextmanager
def _explained(repo_id: str, advice: str = "") -> Iterator[None]:
    try:
        yield
    except HFValidationError as error:
        raise HubError(f"{repo_id!r} cannot name a repository: {error}", f"Give one like user/name.{advice}") from error
    # The upload of a large file fails with a plain RuntimeError or ValueError.
    except (HfHubHTTPError, OfflineModeIsEnabled, httpx.HTTPError, OSError, RuntimeError, ValueError) as error:
        cause = " ".join(str(error).split()) or type(error).__name__
        remedy = "Check the network, and log in with `hf auth login` or HF_TOKEN, with a token that may write there."
        raise HubError(f"Nothing was pushed to {repo_id}: {cause}", remedy + advice) from error
