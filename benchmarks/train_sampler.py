"""The kernels that one full-size chunk launches, from the plain model and from the sampler, counted with no GPU.

Eager operations are counted on fake CUDA tensors, without views and allocations. A compiled layer counts as the library
calls and fused kernels that torch's compiler schedules for Triton. `make gpu-check` counts real launches.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch._inductor import config as inductor_config
from torch._inductor.compile_fx import compile_fx
from torch._inductor.scheduler import NopKernelSchedulerNode

from benchmarks._dispatch import count_sampling, kind_of, random_objective, sampling_network
from benchmarks.common import print_table
from robostage.train import TrainConfig, get_config
from robostage.train.model.weights import fill_weights
from robostage.train.policy.sampler import inference_model


class _Scheduled(BaseException):
    """Stops the compiler once it has fused, since writing Triton's code would need a GPU."""


def _scheduled_kernels(graph: torch.fx.GraphModule, inputs: list[Any]) -> int:
    def stop(nodes: list[Any]) -> list[Any]:
        launches = (node for node in nodes if not isinstance(node, NopKernelSchedulerNode))
        raise _Scheduled(sum(type(getattr(node, "node", None)).__name__ != "MultiOutput" for node in launches))

    try:
        with inductor_config.patch(cpu_backend="triton", force_disable_caches=True, _post_fusion_custom_pass=stop):
            compile_fx(graph, inputs)
    except _Scheduled as scheduled:
        return scheduled.args[0]
    raise AssertionError("the compiler did not schedule this graph")


def compiled_kernels(config: TrainConfig, *, rearranged: bool) -> dict[str, int]:
    """The kernels of each kind of layer, from a shallow model of the same widths."""
    model = config.model
    shallow = replace(model, depth=2, vocab_size=64, sampling_steps=1, vision=replace(model.vision, depth=1))
    config, kernels = replace(config, model=shallow), {}
    network, sample = sampling_network(fill_weights(inference_model(config, "mixed"), None), rearranged=rearranged)
    for layer in network.layers():

        def count(graph: torch.fx.GraphModule, inputs: list[Any], kind: str = kind_of(layer)) -> Callable[..., Any]:
            kernels[kind] = _scheduled_kernels(graph, inputs)
            return graph.forward

        layer.compiled = torch.compile(layer.eager, backend=count, fullgraph=True, dynamic=False)
    torch.compiler.reset()
    with torch.autocast("cpu", torch.bfloat16):
        sample(random_objective(config, 1).batch(1, 0, 1))
    return kernels


def main() -> None:
    preset, rows = get_config("pi05"), []
    for trainable in ("all", "lora"):
        config = replace(preset, trainable=trainable, data=replace(preset.data, cameras=("a", "b", "c")))
        eager, compiled = [], []
        for rearranged in (False, True):
            eager.append(count_sampling(config, rearranged=rearranged)["kernels"])
            counts = count_sampling(config, rearranged=rearranged, compiled=True)
            each = compiled_kernels(config, rearranged=rearranged)
            compiled.append(counts["kernels"] + sum(counts[kind] * kernels for kind, kernels in each.items()))
        rows += [[trainable, "eager", *eager], [trainable, "compiled layers", *compiled]]
    print_table(
        "Kernels in one chunk of pi05: three views, 50 actions and 10 flow steps, with real-time chunking",
        ["Trained", "Run with", "Plain model", "Sampler"],
        rows,
    )


if __name__ == "__main__":
    main()
