"""Runs the benchmarks one at a time, each in its own process: all of them, or those whose names hold a given word."""

import subprocess
import sys
import time
from pathlib import Path

# These need most of a 24 GB machine, or a GPU, so they run only when they are named.
_NOT_BY_DEFAULT = ("train_full_size_parity", "train_full_size_lora", "improve_full_size_lora", "gpu_check")


def main(words: list[str]) -> None:
    files = sorted(Path(__file__).parent.glob("[!_]*.py"))
    known = [file.stem for file in files if "\ndef main(" in file.read_text(encoding="utf-8")] + ["gpu_check"]
    if unknown := [word for word in words if not any(word in name for name in known)]:
        sys.exit(f"No benchmark matches {', '.join(unknown)}. Choose from: {', '.join(known)}.")
    failed = []
    for name in known:
        if name in words or (name not in _NOT_BY_DEFAULT and any(word in name for word in words or [""])):
            print(f"\n## {name}", flush=True)
            started = time.monotonic()
            if subprocess.run([sys.executable, "-m", f"benchmarks.{name}"], check=False).returncode:
                failed.append(name)
            print(f"\n({name} took {time.monotonic() - started:.0f} s)", flush=True)
    if failed:
        sys.exit(f"Failed: {', '.join(failed)}")


if __name__ == "__main__":
    main([word for argument in sys.argv[1:] for word in argument.split(",") if word])
