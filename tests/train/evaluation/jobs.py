"""Jobs for the pool's tests. Spawned workers import them from here."""

import os
import signal
import sys
from dataclasses import dataclass

from robostage.core.errors import SettingsError
from robostage.sim import SimulatorError


@dataclass(frozen=True)
class Errand:
    what: str | int

    def run(self, envs, infer):
        if self.what == "die":
            os.kill(os.getpid(), signal.SIGKILL)
        if self.what == "blow up":
            raise SimulatorError("The physics broke down.")
        if self.what == "bug":
            raise IndexError("no such body")
        if self.what == "misuse":
            raise SettingsError("No such task.", "Name another.")
        if self.what == "torch":
            return "torch" in sys.modules
        return infer(self.what) + infer(1)
