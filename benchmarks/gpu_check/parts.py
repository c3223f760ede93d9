"""The parts of the check, with the most valuable first."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Part:
    """`job` names a generator as "module:function". It takes the device and `arguments`, and yields dicts of figures.

    `seconds` is the part's share of the time, and `needs` are the packages without which it is skipped.
    """

    name: str
    job: str
    seconds: float
    arguments: Mapping[str, Any] = field(default_factory=dict)
    needs: tuple[str, ...] = ()


def _tests(name: str, seconds: float, *selection: str, needs: tuple[str, ...] = ()) -> Part:
    job = "benchmarks.gpu_check.run_tests:run"
    return Part(name, job, seconds, {"selection": selection}, ("pytest", "hypothesis", *needs))


def _lerobot(name: str, seconds: float, **arguments: Any) -> Part:
    return Part(name, "benchmarks.gpu_check.lerobot_step:measure", seconds, arguments, ("lerobot",))


_SPEED = "benchmarks.gpu_check.speed"
_TRAIN_TESTS = ("tests/gpu/test_flash_prefix.py", "tests/gpu/test_sampler.py", "tests/gpu/test_step.py")

PARTS = (
    _tests("tests", 120, *_TRAIN_TESTS, "-k", "not compiled"),
    Part("training", f"{_SPEED}:training", 300),
    Part("chunk", f"{_SPEED}:chunk", 180),
    Part("lora", f"{_SPEED}:lora", 300),
    Part("vae", "benchmarks._vae_speed:measure", 180, needs=("diffusers",)),
    _lerobot("lerobot", 240),
    Part("training-plain", f"{_SPEED}:training", 120, {"plain": True}),
    Part("lora-plain", f"{_SPEED}:lora", 120, {"plain": True}),
    Part("real-run", "benchmarks.gpu_check.real_run:measure", 540),
    _tests("tests-compiled", 420, *_TRAIN_TESTS, "-k", "compiled"),
    _tests("tests-pbrl", 60, "tests/gpu/test_pbrl_encoder.py", needs=("timm",)),
    _tests("tests-preprocess", 180, "tests/gpu/test_vae_encoder.py", needs=("diffusers",)),
    Part("first-step", "benchmarks.gpu_check.first_step:measure", 420),
    # lerobot compiles its whole model as one graph, which is slow, so each of these settings is a part of its own.
    _lerobot("lerobot-compiled", 540, compile_mode="default", checkpointing=[False]),
    _lerobot("lerobot-compiled-checkpointing", 540, compile_mode="default", checkpointing=[True]),
    _lerobot("lerobot-max-autotune", 900, compile_mode="max-autotune", checkpointing=[False]),
)
