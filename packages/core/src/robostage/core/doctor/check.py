import os
import subprocess
from dataclasses import dataclass


@dataclass(frozen=True)
class Check:
    """One line of `robostage doctor`. With a remedy it is printed as a gap: something that the machine lacks."""

    subject: str
    finding: str
    remedy: str = ""

    def __str__(self) -> str:
        line = f"{'gap' if self.remedy else 'ok':4} {self.subject}: {self.finding}"
        return f"{line}\n     {self.remedy}" if self.remedy else line


def output_of(*command: str, **variables: str) -> str | None:
    """What the command prints, or None if it is absent, fails or hangs."""
    try:
        done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True, timeout=60)
    except (OSError, subprocess.SubprocessError):
        return None
    return None if done.returncode else done.stdout


def in_container() -> bool:
    return "ROBOSTAGE_IMAGE" in os.environ
