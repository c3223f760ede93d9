"""PI0.5: a prefix of images and text, and an action expert that reads it and is trained by flow matching."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, get_args

import torch
from torch import Tensor, nn
from torch.nn import functional

from robostage.core.errors import SettingsError
from robostage.train.model import flow, lora
from robostage.train.model.base import FileLayout, Model
from robostage.train.model.config import Trainable
from robostage.train.model.inputs import Chunks, FlowNoise, Guidance, Losses, Observation, Targets
from robostage.train.model.linear import Float32Linear
from robostage.train.model.pi05 import layouts
from robostage.train.model.pi05.attention import rotary_angles, sequence_starts
from robostage.train.model.pi05.config import Pi05Config
from robostage.train.model.pi05.embeddings import (
    SoftPrompt,
    SpeedModulation,
    TimeEmbedding,
    TokenEmbedding,
    VisionEncoder,
)
from robostage.train.model.pi05.inference import InferencePi05
from robostage.train.model.pi05.initialise import initial_value
from robostage.train.model.pi05.kernels import choose_attention
from robostage.train.model.pi05.layers import AdaptiveRMSNorm, ExpertLayer, PrefixLayer, RMSNorm


class _Context(NamedTuple):
    """All that the expert needs of an observation, worked out once however many denoising steps follow."""

    keys_and_values: list[tuple[Tensor, Tensor]]
    rotary: Tensor
    mask: Tensor
    speed_condition: Tensor | None


class ChunkHead(nn.Module):
    """The two linear maps that take the steps of a chunk into the expert and out of it.

    These numbers drive a robot, and bf16 would keep under three digits of them.
    """

    def __init__(self, chunk_width: int, expert_width: int) -> None:
        super().__init__()
        self.input = Float32Linear(chunk_width, expert_width)
        self.output = Float32Linear(expert_width, chunk_width)


class Pi05(Model):
    """Make one with `build_model`, which also gives it weights."""

    kind = "pi05"
    config: Pi05Config
    flash_attention = False
    """Whether the prefix attends with the flash kernel, which needs CUDA and bf16."""

    def __init__(self, config: Pi05Config) -> None:
        super().__init__(config)
        width, integration = config.expert_width, config.speed_integration
        self.vision = VisionEncoder(config)
        self.text = TokenEmbedding(config)
        self.soft_prompt = SoftPrompt(config) if integration == "soft_prompt" else None
        self.prefix = nn.ModuleList(PrefixLayer(config, is_last=i == config.depth - 1) for i in range(config.depth))
        self.time = TimeEmbedding(width)
        self.speed_modulation = SpeedModulation(width) if integration == "modulation" else None
        self.expert = nn.ModuleList(ExpertLayer(config) for _ in range(config.depth))
        self.expert_norm = AdaptiveRMSNorm(width)
        self.action_head = ChunkHead(config.action_dim, width)
        self.track_head = ChunkHead(config.track_head_dim, width) if config.track_head_dim else None

    def add_lora(self, rank: int, expert_rank: int) -> None:
        lora.add_adapters(self.prefix, rank)
        lora.add_adapters(self.expert, expert_rank)

    def float32_parameters(self) -> set[nn.Parameter]:
        """As in openpi: the patch and position embeddings, Gemma's norms, the time MLP and the action projections."""
        modules = [module for module in self.modules() if isinstance(module, Float32Linear | RMSNorm)]
        embedding = (self.vision.stem, self.vision.patches, self.vision.numbers)
        kept = {weight for module in (*modules, *embedding) if module is not None for weight in module.parameters()}
        return kept | {self.vision.positions}

    def set_trainable(self, part: Trainable, *, image_encoder: bool = False) -> None:
        """No backward pass enters a prefix in which nothing learns."""
        super().set_trainable("all" if part in get_args(Trainable.__value__) else part)
        self.requires_grad_(part != "track_head")
        if part == "lora":
            for module in (self.vision, self.text, self.prefix, self.expert, self.expert_norm):
                for name, parameter in module.named_parameters():
                    parameter.requires_grad_(lora.is_adapter(name))
        elif part == "expert":
            for module in (self.vision, self.text, self.prefix):
                module.requires_grad_(False)
        elif part == "track_head":
            if self.track_head is None:
                raise SettingsError("This model has no track head to train.", "Choose a stage 2 config.")
            self.track_head.requires_grad_(True)
        if image_encoder:
            self.vision.requires_grad_(True)

    def losses(self, observation: Observation, targets: Targets, noise: FlowNoise) -> Losses:
        return self._losses(observation, targets, noise, by_entry=False)

    def errors(self, observation: Observation, targets: Targets, noise: FlowNoise) -> Losses:
        return self._losses(observation, targets, noise, by_entry=True)

    def _losses(self, observation: Observation, targets: Targets, noise: FlowNoise, *, by_entry: bool) -> Losses:
        context = self._context(observation, chunks=noise.time.shape[1:].numel())
        time, action_mask = noise.time[..., None, None], targets.action_mask[..., None]
        actions, tracks = torch.lerp(targets.actions, noise.actions, time), None
        if targets.tracks is not None and noise.tracks is not None:
            tracks = torch.lerp(targets.tracks, noise.tracks, time)
        if noise.delay is not None and self.config.max_delay:
            # Training-time real-time chunking (arXiv 2512.05964): the steps of the delay are given, and not predicted.
            given = flow.within_delay(noise.delay, self.config.action_horizon)[..., None]
            actions, action_mask = targets.actions.where(given, actions), action_mask & ~given
        predicted = self._predict(context, Chunks(actions, tracks), noise.time, noise.delay)

        def loss(prediction: Tensor, clean: Tensor, start: Tensor, mask: Tensor) -> Tensor:
            wanted = clean if self.config.prediction == "sample" else start - clean
            mask = mask.expand_as(prediction)
            errors = (prediction - wanted).square() if self.config.error == "squared" else (prediction - wanted).abs()
            errors = errors * mask
            return errors if by_entry else errors.sum(dim=(-2, -1)) / mask.sum(dim=(-2, -1)).clamp(min=1)

        action_loss = loss(predicted.actions, targets.actions, noise.actions, action_mask)
        if predicted.tracks is None or targets.tracks is None or noise.tracks is None:
            return Losses(action_loss, None)
        track_mask = targets.action_mask[..., None] if targets.track_mask is None else targets.track_mask
        return Losses(action_loss, loss(predicted.tracks, targets.tracks, noise.tracks, track_mask))

    @torch.no_grad()
    def denoise(
        self, observation: Observation, noise: FlowNoise, guidance: Guidance | None = None, *, steps: int | None = None
    ) -> Chunks:
        context = self._context(observation, chunks=noise.time.shape[1:].numel())
        times = flow.sampling_times(steps or self.config.sampling_steps)
        delay = None if guidance is None else guidance.delay

        def predict(chunks: Chunks, step: int) -> Chunks:
            return self._predict(context, chunks, torch.full_like(noise.time, times[step]), delay)

        return flow.integrate(self.config, predict, noise, guidance, len(times))

    def for_sampling(self, steps: int) -> Model:
        return InferencePi05(self, steps)

    def choose_kernels(self, precision: str, cameras: int, buckets: Sequence[int], *, fast: bool) -> list[str]:
        lengths = [self.config.prefix_length(cameras, bucket) for bucket in buckets]
        self.flash_attention = choose_attention(self.config, self.device, precision, lengths) and fast
        return ["flash attention"] if self.flash_attention else []

    def fresh_weights(self, names: Sequence[str], seed: int) -> Iterator[tuple[str, Tensor]]:
        tensors = self.state_dict()
        return ((name, initial_value(self.config, name, tensors[name].shape, seed)) for name in names)

    def may_start_fresh(self, name: str) -> bool:
        return name.startswith(("soft_prompt.", "speed_modulation.", "track_head."))

    def layout_of(self, keys: Sequence[str]) -> FileLayout:
        return super().layout_of(keys) if "action_head.output.weight" in keys else layouts.published_layout(self, keys)

    def encode_prefix(self, observation: Observation) -> tuple[list[tuple[Tensor, Tensor]], Tensor]:
        """Each layer's keys and values, and which of their tokens each sample has."""
        x_BSW, present_BS = self._embed_prefix(observation)
        if self.flash_attention and observation.image_masks:
            # A missing camera leaves a gap, and the kernel wants all padding at the end. No position changes.
            present_BS, order_BS = present_BS.sort(dim=1, descending=True, stable=True)
            x_BSW = x_BSW.take_along_dim(order_BS[..., None], dim=1)
        rotary = rotary_angles(present_BS.cumsum(dim=1) - 1, self.config.head_dim)
        visible = sequence_starts(present_BS) if self.flash_attention else present_BS[:, None, None, :]
        keys_and_values = []
        for layer in self.prefix:
            x_BSW, keys, values = layer(x_BSW, rotary, visible)
            keys_and_values.append((keys, values))
        return keys_and_values, present_BS

    def _context(self, observation: Observation, chunks: int) -> _Context:
        keys_and_values, present_BS = self.encode_prefix(observation)
        speed_condition = None
        if self.speed_modulation is not None:
            speed_BV = observation.speed.reshape(len(present_BS), -1)
            speed_condition = self.speed_modulation(speed_BV).repeat_interleave(chunks // speed_BV.shape[1], dim=1)
        return _Context(keys_and_values, *self.expert_layout(present_BS, chunks), speed_condition)

    def _embed_prefix(self, observation: Observation) -> tuple[Tensor, Tensor]:
        """The prefix's tokens (cameras, soft prompt, text), and which of them each sample has."""
        parts = self._embed_images(observation)
        if self.soft_prompt is not None:
            prompt = self.soft_prompt(observation.speed)
            parts.append((prompt, prompt.new_ones(prompt.shape[:2], dtype=torch.bool)))
        text = self.text(observation.tokens)
        parts.append((text, observation.token_mask))
        tokens, present = zip(*parts, strict=True)
        return torch.cat([part.to(text.dtype) for part in tokens], dim=1), torch.cat(present, dim=1)

    def _embed_images(self, observation: Observation) -> list[tuple[Tensor, Tensor]]:
        count, size, masks = len(observation.tokens), self.config.image_size, observation.image_masks
        shapes = {camera: tuple(image.shape) for camera, image in observation.images.items()}
        if set(shapes.values()) != {(count, size, size, 3)} or len({x.dtype for x in observation.images.values()}) > 1:
            raise SettingsError(
                f"The model needs one camera or more, all of one dtype and shaped {(count, size, size, 3)}.",
                f"It was given {shapes}.",
            )
        # Indexing with the masks themselves would make the CPU wait for the GPU to count their rows.
        rows = {camera: self.to_device(mask.nonzero()[:, 0]) for camera, mask in masks.items()}
        views = [image[rows[camera]] if camera in rows else image for camera, image in observation.images.items()]
        numbers = None
        if self.config.vision.reads_numbers:
            values = self.text.values_by_slot(observation.tokens, self.config.number_slots)
            numbers = torch.cat([values[rows[camera]] if camera in rows else values for camera in shapes])
        parts, encoded = [], self.vision(torch.cat(views), numbers).split([len(view) for view in views])
        for camera, tokens in zip(shapes, encoded, strict=True):
            present = tokens.new_ones(count, dtype=torch.bool)
            if camera in masks:
                present = self.to_device(masks[camera])
                tokens = tokens.new_zeros(count, *tokens.shape[1:]).index_copy(0, rows[camera], tokens)
            parts.append((tokens, present[:, None].expand(-1, tokens.shape[1])))
        return parts

    def expert_layout(self, present_BS: Tensor, chunks: int) -> tuple[Tensor, Tensor]:
        """Positions and attention mask of the expert's tokens. Each chunk sees only the prefix and itself."""
        config, length = self.config, self.config.expert_tokens
        index = torch.arange(chunks * length, device=self.device)
        chunk, step = index // length, index % length
        part = step // config.action_horizon
        rotary = rotary_angles(present_BS.sum(dim=1, keepdim=True) + step, config.head_dim)
        among_themselves = (chunk[:, None] == chunk) & (part[:, None] >= part)
        of_prefix = present_BS[:, None].expand(-1, len(index), -1)
        mask = torch.cat([of_prefix, among_themselves.expand(len(present_BS), -1, -1)], dim=2)
        return rotary, mask.repeat_interleave(config.heads // config.kv_heads, dim=1)[:, None]

    def embed_chunks(self, chunks: Chunks) -> Tensor:
        """The expert's tokens: any tracks, and then the actions."""
        x = self.action_head.input(chunks.actions)
        if self.track_head is None or chunks.tracks is None:
            return x
        return torch.cat([self.track_head.input(chunks.tracks), x], dim=-2)

    def read_chunks(self, hidden: Tensor) -> Chunks:
        horizon = self.config.action_horizon
        return Chunks(
            self.action_head.output(hidden[..., -horizon:, :]),
            None if self.track_head is None else self.track_head.output(hidden[..., :horizon, :]),
        )

    def pinned_tokens(self, delay: Tensor | None, time: Tensor) -> list[Tensor]:
        """The layers' last input: which tokens hold clean actions. A model with no `max_delay` has no such input."""
        config = self.config
        if not config.max_delay:
            return []
        pinned = flow.within_delay(torch.zeros_like(time) if delay is None else delay, config.action_horizon)
        return [functional.pad(pinned, (config.expert_tokens - config.action_horizon, 0))]

    def _predict(self, context: _Context, chunks: Chunks, time: Tensor, delay: Tensor | None) -> Chunks:
        x = self.embed_chunks(chunks)
        x_BVTW = x.reshape(len(x), -1, *x.shape[-2:])
        pinned = [tokens.reshape(x_BVTW.shape[:-1]) for tokens in self.pinned_tokens(delay, time)]
        # Pinned tokens are clean, so they get a second condition, for a flow time of 0.
        condition = self.time(functional.pad(time.reshape(len(x), -1, 1), (0, len(pinned))))
        if context.speed_condition is not None:
            condition = condition + context.speed_condition[:, :, None]
        for layer, (keys, values) in zip(self.expert, context.keys_and_values, strict=True):
            x_BVTW = layer(x_BVTW, condition, context.rotary, context.mask, keys, values, *pinned)
        return self.read_chunks(self.expert_norm(x_BVTW, condition, *pinned)[0].reshape(x.shape))
