"""Metrics go to a JSON Lines file always, and to wandb where that is enabled and works."""

import json
import netrc
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Self
from urllib.parse import urlparse

from robostage.core.files import write_text
from robostage.core.progress import say
from robostage.train.checkpoint import METRICS_FILE, read_metrics

_WANDB_WAIT_SECONDS = 60


class Metrics:
    """The run's log from `step` on. What a killed run logged after that step is dropped, since it is done again."""

    def __init__(self, run_dir: Path, step: int) -> None:
        self._path = run_dir / METRICS_FILE
        self._wandb: Any = None
        kept = [line for line in read_metrics(run_dir) if line["step"] <= step] if step else []
        write_text(self._path, "".join(f"{json.dumps(line)}\n" for line in kept))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *exception: object) -> None:
        self._tell_wandb(lambda run: run.finish(exit_code=int(kind is not None)))

    def log(self, step: int, values: Mapping[str, float]) -> None:
        line = {"step": step, **values}
        with self._path.open("a", encoding="utf-8") as file:
            file.write(f"{json.dumps(line)}\n")
        self._tell_wandb(lambda run: run.log(line))

    def _tell_wandb(self, call: Callable[[Any], object]) -> None:
        try:
            if self._wandb is not None:
                call(self._wandb)
        except Exception as error:  # such as when the SIGTERM that asks for a save has ended wandb's own process
            self._wandb = None
            say(f"wandb stopped working ({type(error).__name__}). Metrics still go to {self._path}.")

    def start_wandb(self, *, project: str, name: str, run_id: str, config: Mapping[str, Any]) -> None:
        """Send later metrics to wandb too. No fault of wandb's stops or stalls the run."""
        mode = os.environ.get("WANDB_MODE") or "online"
        if mode == "disabled":
            return
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        os.environ.setdefault("WANDB_FINISH_TIMEOUT", str(_WANDB_WAIT_SECONDS))
        try:
            key_file = None if os.environ.get("WANDB_API_KEY") else os.environ.get("WANDB_API_KEY_FILE")
            key = Path(key_file).read_text().strip() if key_file else None
            if mode == "online" and not (key or _has_login()):
                mode = "offline"
                say("wandb has no login, so it logs offline. Set WANDB_API_KEY, or use `wandb sync` afterwards.")
            import wandb

            self._wandb = wandb.init(
                project=os.environ.get("WANDB_PROJECT") or project,
                name=name,
                id=run_id,
                resume="allow" if mode == "online" else None,
                mode=mode,
                config=dict(config),
                dir=os.environ.get("WANDB_DIR") or self._path.parent,
                settings=wandb.Settings(api_key=key, init_timeout=_WANDB_WAIT_SECONDS, console="off", silent=True),
            )
            # wandb's own step may never go back, and a resumed run's does.
            self._wandb.define_metric("*", step_metric="step")
            if mode == "online":
                say(f"wandb: project {self._wandb.project}, run {run_id}")
        except Exception as error:
            # Its messages can quote the server's address or the key, which must stay out of logs.
            say(f"wandb did not start ({type(error).__name__}). Metrics still go to {self._path}.")


def _has_login() -> bool:
    if os.environ.get("WANDB_API_KEY") or os.environ.get("WANDB_IDENTITY_TOKEN_FILE"):
        return True
    host = urlparse(os.environ.get("WANDB_BASE_URL") or "https://api.wandb.ai").netloc
    try:
        return host in netrc.netrc(os.environ.get("NETRC")).hosts
    except (OSError, netrc.NetrcParseError):
        return False
