"""The policies that can be evaluated: a checkpoint, a server that speaks openpi's protocol, or a Python object."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from robostage.core.errors import RobostageError, SettingsError
from robostage.core.progress import say
from robostage.train.checkpoint import Checkpoint
from robostage.train.evaluation.workers import InferBatch
from robostage.train.model.config import STAND_IN
from robostage.train.policy.info import METADATA_KEY, PolicyInfo

_SERVER_SECONDS = 300  # openpi's server compiles during its first request


class AnyPolicy(Protocol):
    """As in openpi. The reply's "actions" are a chunk of (steps, width)."""

    def infer(self, request: Any, /) -> Mapping[str, Any]: ...


type PolicySource = str | Path | AnyPolicy


def is_server(source: object) -> bool:
    return isinstance(source, str) and source.startswith(("ws://", "wss://"))


@dataclass(frozen=True)
class OpenedPolicy:
    """A policy whose weights are not loaded yet. `origin` is its checkpoint, its server's address, or itself."""

    info: PolicyInfo
    origin: Checkpoint | str | AnyPolicy
    identity: Mapping[str, Any]
    """What decides its actions, beside a checkpoint's files. Results of two identities are never mixed."""

    def __str__(self) -> str:
        where = self.origin.path if isinstance(self.origin, Checkpoint) else self.info.run
        return f"{where} ({STAND_IN})" if self.info.stand_in else str(where)

    @property
    def checkpoint(self) -> Checkpoint | None:
        return self.origin if isinstance(self.origin, Checkpoint) else None

    @property
    def tags(self) -> list[str]:
        """The words that keep its results apart from those of the same checkpoint when it runs as usual."""
        if self.checkpoint is None:
            return ["served"] if self.info.run_id else []
        return [f"flow{self.identity['flow_steps']}"] if self.identity else []

    def fingerprints(self) -> dict[str, Any]:
        return {**(self.checkpoint.fingerprints() if self.checkpoint else {}), **self.identity}

    def results_folder(self, project_root: str | Path | None, kind: str) -> Path:
        """Under `project_root`, or else the project that holds the checkpoint, or else the current folder."""
        root = project_root or (self.checkpoint and self.checkpoint.project_root) or "."
        return Path(root).expanduser().absolute() / kind / self.info.config / self.info.run

    @contextmanager
    def loaded(self, *, device: str, fast_paths: bool, largest_batch: int) -> Iterator[InferBatch]:
        """The policy as a function from waiting requests, each with its "seed", to their chunks."""
        if isinstance(self.origin, Checkpoint):
            with _in_this_process(self.origin, device, self.identity, fast_paths, largest_batch) as infer_batch:
                yield infer_batch
            return
        from robostage.train.serving import PolicyClient

        policy = PolicyClient(self.origin, timeout=_SERVER_SECONDS) if isinstance(self.origin, str) else self.origin
        try:
            if _identity(policy) != self.identity:
                raise RobostageError(f"{self.origin} now serves another policy.", "Run the command again.")
            yield lambda requests: [_chunk(policy, request, self.info) for request in requests]
        finally:
            if isinstance(policy, PolicyClient) and policy is not self.origin:
                policy.close()


def open_policy(
    source: PolicySource, *, name: str | None = None, tokenizer: str | Path | None = None, flow_steps: int | None = None
) -> OpenedPolicy:
    """`name` is for a policy that does not say which it is, such as one behind openpi's server."""
    if isinstance(source, str | Path) and not is_server(source):
        if name is not None:
            raise SettingsError("--name is for a server, and a checkpoint has a name of its own.", "Leave it out.")
        checkpoint = Checkpoint.open(source, tokenizer=tokenizer)
        return OpenedPolicy(PolicyInfo.of(checkpoint), checkpoint, {"flow_steps": flow_steps} if flow_steps else {})
    if tokenizer or flow_steps:
        raise SettingsError("--tokenizer and --flow-steps cannot change a running policy.", "Give them to its server.")
    if isinstance(source, str | Path):
        from robostage.train.serving import PolicyClient

        with PolicyClient(str(source), timeout=_SERVER_SECONDS) as client:
            return OpenedPolicy(_info(client, name), client.url, _identity(client))
    return OpenedPolicy(_info(source, name), source, _identity(source))


def _metadata(policy: AnyPolicy) -> Mapping[str, Any]:
    metadata = getattr(policy, "metadata", None)
    return metadata if isinstance(metadata, Mapping) and METADATA_KEY in metadata else {}


def _info(policy: AnyPolicy, name: str | None) -> PolicyInfo:
    if name is not None and not re.fullmatch(r"\w[\w.+-]{0,99}", name):
        raise SettingsError(f"--name is {name!r}.", "It names a folder: use letters, digits, dots and dashes.")
    if metadata := _metadata(policy):
        if metadata.get("resample_chunks"):
            raise SettingsError(
                "This policy resamples its own chunks, and its results would be taken for trained speeds.",
                "Serve it without --resample-chunks, and give that flag to the evaluation.",
            )
        return PolicyInfo.from_dict(metadata[METADATA_KEY] | ({"run": name} if name else {}))
    if name is None:
        raise SettingsError(
            "This policy does not say which it is, so its results could be mixed with another's.",
            "Give it a name of its own with --name.",
        )
    return PolicyInfo(name)


def _identity(policy: AnyPolicy) -> dict[str, Any]:
    if not (metadata := _metadata(policy)):
        return {}
    return {"run_id": metadata[METADATA_KEY]["run_id"]} | {
        key: metadata[key] for key in ("step", "flow_steps", "max_step")
    }


def _chunk(policy: AnyPolicy, request: dict[str, Any], info: PolicyInfo) -> np.ndarray:
    # Our server refuses a speed that its policy would ignore.
    reply = policy.infer(request | {"speed": 1.0} if info.speed_integration == "none" else request)
    chunk = np.asarray(reply["actions"])
    if chunk.ndim != 2 or not np.isfinite(chunk).all():
        raise RobostageError(f"{info.run} gave no chunk of finite actions.", "Reply with an array of (steps, width).")
    return chunk


@contextmanager
def _in_this_process(
    checkpoint: Checkpoint, device: str, options: Mapping[str, Any], fast_paths: bool, largest_batch: int
) -> Iterator[InferBatch]:
    import torch

    from robostage.train.policy import Policy

    if checkpoint.published:
        say(f"It is in {checkpoint.config.name}'s layout, and has {checkpoint.describe()}.")
    policy = Policy(checkpoint, device=device, **options)
    if fast_paths and policy.device.type == "cuda":
        say("Setting up the fast paths, which takes minutes the first time. --no-fast-paths skips this.")
        say(f"Fast paths: {', '.join(policy.warm_up(largest_batch=largest_batch)) or 'none'}")
    on_cpu = policy.device.type == "cpu"

    def infer_batch(requests: list[dict[str, Any]]) -> list[np.ndarray]:
        # Batching changes the rounding and gains little on a CPU, so there each request runs alone and is repeatable.
        batches = [[request] for request in requests] if on_cpu else [requests]
        return [
            reply["actions"] for batch in batches for reply in policy.infer_batch(batch, [r["seed"] for r in batch])
        ]

    threads = torch.get_num_threads()
    if on_cpu and not checkpoint.config.model.is_large:
        torch.set_num_threads(1)  # the cores are better spent on the simulators
    try:
        yield infer_batch
    finally:
        torch.set_num_threads(threads)
