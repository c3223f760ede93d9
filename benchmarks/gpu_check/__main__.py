"""Test and time the GPU paths, with random weights and no download. A rerun continues with what has not passed."""

import signal
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import click

from benchmarks.common import hardware
from benchmarks.gpu_check.parts import PARTS
from benchmarks.gpu_check.processes import ROOT
from benchmarks.gpu_check.runner import Check
from benchmarks.gpu_check.summary import print_summary
from robostage.core import cli
from robostage.core.errors import RobostageError, SettingsError, choices_hint
from robostage.core.fingerprints import stream_fingerprint

_NAMES = [part.name for part in PARTS]
_CODE = ("packages/*/src/**/*.py", "benchmarks/**/*.py", "tests/gpu/*.py")


def _gpu_name() -> str:
    """Another process asks, so that this one holds none of the GPU's memory."""
    code = "import torch; print(torch.cuda.get_device_name() if torch.cuda.is_available() else '')"
    if name := subprocess.run([sys.executable, "-c", code], stdout=subprocess.PIPE, text=True).stdout.strip():
        return name
    raise RobostageError("torch finds no GPU.", "`make doctor` says why, and --device cpu is a rehearsal.")


@cli.command("gpu-check", help=__doc__)
@click.option("--out", type=click.Path(dir_okay=False, path_type=Path), default="outputs/gpu-check.json")
@click.option("--device", type=click.Choice(["cuda", "cpu"]), default="cuda", help="cpu rehearses with stand-ins.")
@click.option("--seconds", type=click.FloatRange(0, min_open=True), default=7200, help="The limit for all parts.")
@click.option("--parts", "names", type=cli.ValueList(), help=f"Only these, in the order given: {', '.join(_NAMES)}.")
@click.option("--again", is_flag=True, help="Also run the parts that have passed.")
def main(out: Path, device: str, seconds: float, names: tuple[str, ...] | None, again: bool) -> None:
    for name in set(names or ()) - set(_NAMES):
        raise SettingsError(f"There is no part named {name!r}.", choices_hint(name, _NAMES))
    parts = [PARTS[_NAMES.index(name)] for name in dict.fromkeys(names or _NAMES)]
    machine = _gpu_name() if device == "cuda" else f"{hardware()}, as a rehearsal with stand-ins"
    code = stream_fingerprint(file.read_bytes() for pattern in _CODE for file in sorted(ROOT.glob(pattern)))
    check = Check(out, device, {"hardware": machine, "torch": version("torch"), "code": code})
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)  # so that the running part is ended and recorded
    try:
        check.run(parts, seconds, again=again)
    finally:
        print(f"\nThe results are in {out}, and each part's output is in {out.with_suffix('.logs')}.")
        print_summary(check.results, machine)
    sys.exit(any(check.status(part) not in ("passed", "skipped", "does not fit") for part in parts))


if __name__ == "__main__":
    main()
