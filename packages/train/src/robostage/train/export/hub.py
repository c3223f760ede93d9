"""Pushing an exported checkpoint to the Hugging Face Hub, with a model card."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import httpx
from huggingface_hub import CommitOperationAdd, HfApi, ModelCardData
from huggingface_hub.errors import HfHubHTTPError, HFValidationError, OfflineModeIsEnabled

from robostage.core.errors import RobostageError
from robostage.core.files import read_json, write_text
from robostage.core.progress import say
from robostage.train.checkpoint import Checkpoint, read_metrics
from robostage.train.export.folder import export_checkpoint
from robostage.train.model.config import STAND_IN

__all__ = ["HubError", "export_to_hub"]

_CARD_FILE, _PREPROCESSOR_FILE = "README.md", "policy_preprocessor.json"
_TOKENIZER_FOLDER = "tokenizer"
_MOST_PROMPTS = 20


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

    After a failed push, the same call keeps the finished export. A repository that exists keeps its visibility.
    """
    opened, out, api = Checkpoint.open(checkpoint), Path(out).expanduser().resolve(), HfApi()
    with _explained(repo_id):
        api.whoami()  # a missing login should not cost an export of several gigabytes
    request = {"run_id": opened.run_id, "step": opened.step, **export}
    marker = f"<!-- exported from {json.dumps(request, sort_keys=True)} -->\n"
    if (out / _CARD_FILE).is_file() and marker in (out / _CARD_FILE).read_text(encoding="utf-8"):
        say(f"{out} is already exported, so it is pushed as it is.")
    else:
        export_checkpoint(opened.path, out, **export)
        write_text(out / _CARD_FILE, f"{model_card(opened, export.get('format', 'lerobot'))}\n{marker}")
    with _explained(repo_id, f" The export is complete in {out}, and the same command pushes it again."):
        repository = api.create_repo(repo_id, private=private, exist_ok=True)
        message = f"Add {opened.config.name} at step {opened.step}"
        api.create_commit(repository.repo_id, list(_files(out, repository.repo_id)), commit_message=message)
    return str(repository)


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


def _files(folder: Path, repo_id: str) -> Iterator[CommitOperationAdd]:
    """lerobot's preprocessor names its tokenizer by a path. On the Hub that must be the top of the repository."""
    contents: dict[str, Path | bytes] = {
        file.relative_to(folder).as_posix(): file for file in sorted(folder.rglob("*")) if file.is_file()
    }
    pipeline = read_json(folder / _PREPROCESSOR_FILE) if _PREPROCESSOR_FILE in contents else {"steps": []}
    for step in pipeline["steps"]:
        if "tokenizer_name" in step["config"]:
            step["config"]["tokenizer_name"] = repo_id
            contents = {name.removeprefix(f"{_TOKENIZER_FOLDER}/"): content for name, content in contents.items()}
            contents[_PREPROCESSOR_FILE] = json.dumps(pipeline, indent=2).encode()
    return (CommitOperationAdd(name, content) for name, content in contents.items())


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
