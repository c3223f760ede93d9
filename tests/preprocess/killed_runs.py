"""Run as a script: one conversion for each moment at which a file is renamed, killed at that moment."""

import itertools
import os
import signal
import sys
from pathlib import Path

from robostage.preprocess import PreprocessSettings
from robostage.preprocess.encoding.vae import load_vae
from robostage.preprocess.run import preprocess_with


def die_at(moment):
    moments, rename = itertools.count(), Path.replace

    def replace(partial, path):
        if next(moments) == moment:
            os.truncate(partial, partial.stat().st_size // 2)
            os.kill(os.getpid(), signal.SIGKILL)
        return rename(partial, path)

    Path.replace = replace


if __name__ == "__main__":
    vae = load_vae("stand-in")
    for moment in itertools.count():
        if not (child := os.fork()):  # forked, to import torch once
            die_at(moment)
            out = Path(sys.argv[2], str(moment))
            preprocess_with(
                PreprocessSettings(rlds_dir=sys.argv[1], output_dir=out, videos=True, device="cpu"), lambda _: vae
            )
            os._exit(0)
        if (code := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])) != -signal.SIGKILL:
            sys.exit(code)
