"""PI0.5 rearranged for sampling on a GPU, where the number of the expert's small kernels decides the time.

It gives what `Pi05.denoise` gives, but for rounding. The changes follow flash-vla's:

- The adaptive norms depend only on the flow step and the speed, so they are looked up in a table.
- Projections that read the same input are one product.
- The expert attends with two products and a softmax, over one buffer of keys for each layer.

Shapes: B batch, T tokens of the expert, W its width, N adaptive norms, M numbers of one norm's modulation.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from robostage.train.model import flow
from robostage.train.model.base import Layer, Model
from robostage.train.model.inputs import Chunks, FlowNoise, Guidance, Observation
from robostage.train.model.linear import MergedLinear, Projections, without_autocast
from robostage.train.model.pi05.attention import product_attention
from robostage.train.model.pi05.layers import AdaptiveRMSNorm, ExpertLayer, modulate

_KEY_MULTIPLE = 16  # matrix kernels are quickest on aligned sizes


class _ExpertStep(Layer):
    """An `ExpertLayer` that is handed its norms' modulations, and writes its own keys after the prefix's."""

    def __init__(self, layer: ExpertLayer) -> None:
        super().__init__()
        self.attention, self.mlp = layer.attention, layer.mlp

    def _compute(
        self,
        x_BTW: Tensor,
        attention_modulation: Tensor,
        mlp_modulation: Tensor,
        rotary: Tensor,
        mask: Tensor,
        keys: Tensor,
        values: Tensor,
        pinned_BT: Tensor | None = None,
    ) -> Tensor:
        tokens, dtype = x_BTW.shape[1], self.mlp.down_proj.weight.dtype
        normed, gate = modulate(x_BTW, attention_modulation, pinned_BT)
        keys[:, :, -tokens:], values[:, :, -tokens:], queries = self.attention(normed.to(dtype), rotary)
        x_BTW = x_BTW + gate * self.attention.output(product_attention(queries, keys, values, mask), tokens)
        normed, gate = modulate(x_BTW, mlp_modulation, pinned_BT)
        return x_BTW + gate * self.mlp(normed.to(dtype))


class InferencePi05(Model):
    """Takes over a `Pi05`, whose weights it shares. That still samples afterwards, but cannot be trained or moved."""

    @torch.no_grad()
    def __init__(self, model: Any, steps: int) -> None:
        super().__init__(model.config)
        self.model, self.steps = model, steps
        for module in list(model.modules()):
            if isinstance(module, Projections):
                module.merge()
        self.expert = torch.nn.ModuleList(map(_ExpertStep, model.expert))
        self._norms = MergedLinear([each.dense for each in model.modules() if isinstance(each, AdaptiveRMSNorm)])
        times = torch.tensor(flow.sampling_times(steps), device=model.device)[:, None]
        if model.config.max_delay:
            times = functional.pad(times, (0, 1))  # pinned steps are clean, so their flow time is 0
        with without_autocast(times):
            self._table = torch.stack(self._norms(model.time(times)), dim=1)[:, :, None]  # steps, N, 1, times, M

    @torch.no_grad()
    def denoise(
        self, observation: Observation, noise: FlowNoise, guidance: Guidance | None = None, *, steps: int | None = None
    ) -> Chunks:
        """Chunks for one speed each, in the number of steps that the table was made for."""
        model = self.model
        prefix, present_BS = model.encode_prefix(observation)
        tokens = model.config.expert_tokens
        padding = -(present_BS.shape[1] + tokens) % _KEY_MULTIPLE
        rotary, mask = model.expert_layout(functional.pad(present_BS, (0, padding)), chunks=1)
        buffers = [[functional.pad(x, (0, 0, 0, padding + tokens)) for x in pair] for pair in prefix]
        table = self._modulations(observation.speed)
        pinned = model.pinned_tokens(None if guidance is None else guidance.delay, noise.time)

        def predict(chunks: Chunks, step: int) -> Chunks:
            x_BTW, modulations = model.embed_chunks(chunks), iter(table[step])
            for layer, (keys, values) in zip(self.expert, buffers, strict=True):
                x_BTW = layer(x_BTW, next(modulations), next(modulations), rotary, mask, keys, values, *pinned)
            return model.read_chunks(modulate(x_BTW, next(modulations), *pinned)[0])

        return flow.integrate(model.config, predict, noise, guidance, self.steps)

    def _modulations(self, speed_B: Tensor) -> Tensor:
        if self.model.speed_modulation is None:
            return self._table
        # The norms are linear in their condition, so the speed adds the same to every step.
        with without_autocast(speed_B):
            added_BM = functional.linear(self.model.speed_modulation(speed_B), self._norms.weight)
        return (self._table + added_BM.unflatten(1, (self._table.shape[1], 1, -1)).transpose(0, 1)).contiguous()
