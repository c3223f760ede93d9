"""Runs commands, several at a time and each on one thread, and keeps account of what they cost."""

import os
import shlex
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from benchmarks.study.plan import Step
from robostage.core.errors import RobostageError, abridge
from robostage.core.files import append_json_line, read_json_lines
from robostage.core.progress import say
from robostage.train.training.signals import deferred_stop

COSTS_FILE = "costs.jsonl"

# Sums round differently on more threads, and a small model gains less from them than from a second run beside it.
_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")
_POLL_SECONDS = 0.2
_LOG_LINES_SHOWN = 8


@dataclass
class _Running:
    step: Step
    later: Sequence[Step]
    process: subprocess.Popen[bytes]


def core_minutes(out: Path) -> dict[str, float]:
    """The processor time of each step, over all the attempts that it took."""
    minutes: dict[str, float] = {}
    for attempt in read_json_lines(out / COSTS_FILE, growing=True):
        minutes[attempt["step"]] = minutes.get(attempt["step"], 0) + attempt["core_seconds"] / 60
    return minutes


def run_chains(chains: Sequence[Sequence[Step]], out: Path, jobs: int) -> None:
    """Run each chain's steps in order, `jobs` chains at a time. A failure ends its own chain and no other."""
    waiting = list(chains)
    running: list[_Running] = []
    failures = []
    passed_on = False
    with deferred_stop() as stop:
        while running or (waiting and not stop.number):
            while waiting and len(running) < jobs and not stop.number:
                step, *later = waiting.pop(0)
                running.append(_Running(step, later, _start(step, out)))
            time.sleep(_POLL_SECONDS)
            if stop.number and not passed_on:
                passed_on = True
                for one in running:
                    # Not Popen.terminate, which would reap a process that has just ended and lose its cost.
                    os.kill(one.process.pid, signal.SIGTERM)
            for one in [one for one in running if _has_ended(one, out)]:
                running.remove(one)
                if one.process.returncode:
                    failures.append(_failure(one.step, out))
                elif one.later:
                    waiting.insert(0, one.later)
    if stop.number:
        say("Stopped. The same command continues.")
        raise SystemExit(128 + stop.number)
    if failures:
        raise RobostageError(f"These steps failed:{abridge(failures)}", "The same command continues from there.")


def _log(step: Step, out: Path) -> Path:
    return out / "logs" / f"{step.name}.log"


def _start(step: Step, out: Path) -> subprocess.Popen[bytes]:
    say(f"{step.name}: robostage {shlex.join(step.arguments)}\n  logging to {_log(step, out)}")
    _log(step, out).parent.mkdir(parents=True, exist_ok=True)
    with _log(step, out).open("ab") as log:
        return subprocess.Popen(
            [sys.executable, "-m", "robostage.core", *step.arguments],
            env=os.environ | _ONE_THREAD,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
        )


def _has_ended(one: _Running, out: Path) -> bool:
    """If the process has ended, note its exit code and its cost, which includes that of its children."""
    pid, status, usage = os.wait4(one.process.pid, os.WNOHANG)
    if not pid:
        return False
    one.process.returncode = os.waitstatus_to_exitcode(status)
    seconds, finished = usage.ru_utime + usage.ru_stime, one.process.returncode == 0
    say(f"{one.step.name}: {'finished' if finished else 'not finished'} after {seconds / 60:.1f} core-minutes.")
    command = {"step": one.step.name, "arguments": [word.replace(str(out), "OUT") for word in one.step.arguments]}
    # Finding that a finished step has nothing left to do is no part of its cost.
    if not any(
        past["finished"] and command.items() <= past.items() for past in read_json_lines(out / COSTS_FILE, growing=True)
    ):
        append_json_line(out / COSTS_FILE, command | {"core_seconds": round(seconds, 1), "finished": finished})
    return True


def _failure(step: Step, out: Path) -> str:
    last_lines = _log(step, out).read_text(encoding="utf-8", errors="replace").splitlines()[-_LOG_LINES_SHOWN:]
    return "\n    ".join([f"{step.name}, whose log {_log(step, out)} ends:", *last_lines])
