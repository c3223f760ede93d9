"""The closing table: each figure beside its plain eager baseline and its target on an H100."""

from collections.abc import Mapping

from benchmarks.common import print_table
from benchmarks.gpu_check.job import Figures
from benchmarks.gpu_check.parts import PARTS

type Cell = float | str


def print_summary(results: Mapping[str, Figures], hardware: str) -> None:
    def status(part: str) -> str:
        result = results.get(part, {"status": "not run"})
        return f"needs {', '.join(result['needs'])}" if result["status"] == "skipped" else result["status"]

    def figure(part: str, name: str) -> Cell:
        return results.get(part, {}).get(name, status(part))

    def row(label: str, measured: Cell, plain: Cell, *, least: float = 0, most: float = 0) -> list[Cell]:
        target = f"at least {least}" if least else f"at most {most}" if most else ""
        if target and "H100" in hardware and not isinstance(measured, str):
            target += ": met" if (measured >= least if least else measured <= most) else ": missed"
        return [label, measured, plain, target]

    rivals = [part.name for part in PARTS if "lerobot" in part.needs]
    rates = [rate for name in rivals if not isinstance(rate := figure(name, "samples_per_second"), str)]
    lerobot = max(rates, default=status("lerobot"))
    settled = all(status(name) in ("passed", "does not fit") for name in rivals)
    ours, plain = (figure(part, "samples_per_second") for part in ("training", "training-plain"))
    vae, plain_vae = figure("vae", "frames_per_second"), figure("vae", "plain_frames_per_second")
    cold, warm = (figure("first-step", f"{cache}_seconds") for cache in ("cold", "warm"))
    plain_start = figure("training-plain", "first_step_seconds")
    rows = [
        row("Full fine-tuning, samples a second", ours, plain, least=60),
        row(
            f"  times lerobot's best{'' if settled else ' so far'}",
            _over(ours, lerobot),
            _over(plain, lerobot),
            least=1.5,
        ),
        row("A chunk with three views, ms", figure("chunk", "chunk_ms"), figure("chunk", "plain_chunk_ms"), most=15),
        row("  kernels launched", figure("chunk", "launches"), figure("chunk", "plain_launches")),
        row("LoRA under a 12 GB cap, GB", figure("lora", "peak_gb"), figure("lora-plain", "peak_gb"), most=12),
        row("  samples a second", figure("lora", "samples_per_second"), figure("lora-plain", "samples_per_second")),
        row("VAE, frames a second", vae, plain_vae),
        row("  times float32 eager", _over(vae, plain_vae), "", least=3),
        row("First step with a cold cache, s", cold, plain_start),
        row("  with a warm one, s", warm, plain_start),
    ]
    by_status: dict[str, list[str]] = {}
    for part in PARTS:
        by_status.setdefault(status(part.name), []).append(part.name)
    print()
    for name, parts in by_status.items():
        print(f"{name.capitalize()}: {', '.join(parts)}")
    if dropped := [name for name, result in results.items() if "warnings" in result]:
        print(f"A fast path was dropped in: {', '.join(dropped)}")
    print_table(f"On {hardware}", ["Figure", "Measured", "Plain eager", "Target on an H100"], rows)


def _over(ours: Cell, theirs: Cell) -> Cell:
    return theirs if isinstance(theirs, str) else ours if isinstance(ours, str) else ours / theirs
