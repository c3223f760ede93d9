"""PI0.5: a prefix of images and text, and an action expert that reads it and is trained by flow matching."""

import contextlib
import dataclasses
from typing import NamedTuple, get_args

import torch
from torch import Tensor, nn
from torch.nn import functional

from robostage.core.errors import SettingsError, choices_hint
from robostage.train.model import lora
from robostage.train.model.config import Pi05Config, Trainable
from robostage.train.model.embeddings import SoftPrompt, SpeedModulation, TimeEmbedding, TokenEmbedding, VisionEncoder
from robostage.train.model.inputs import Chunks, FlowNoise, Guidance, Losses, Observation, Targets
from robostage.train.model.layers import AdaptiveRMSNorm, ExpertLayer, LayeredModel, PrefixLayer, rotary_angles

TRAINABLE: tuple[str, ...] = get_args(Trainable.__value__)


class _Context(NamedTuple):
    """All that the expert needs of an observation, worked out once however many denoising steps follow."""

    keys_and_values: list[tuple[Tensor, Tensor]]
    rotary: Tensor
    mask: Tensor
    speed_condition: Tensor | None


class ChunkHead(nn.Module):
    """The two linear maps that take the steps of a chunk into the expert and out of it."""

    def __init__(self, chunk_width: int, expert_width: int) -> None:
        super().__init__()
        self.input = nn.Linear(chunk_width, expert_width)
        self.output = nn.Linear(expert_width, chunk_width)

    def embed(self, chunk: Tensor) -> Tensor:
        return self.input(chunk.to(self.input.weight.dtype))

    def read(self, hidden: Tensor) -> Tensor:
        # These numbers drive a robot, and bf16 would keep under three digits of them.
        with contextlib.nullcontext() if hidden.is_meta else torch.autocast(hidden.device.type, enabled=False):
            return functional.linear(hidden.float(), self.output.weight.float(), self.output.bias.float())


class Pi05(LayeredModel):
    """Make one with `build_model`, which also gives it weights."""

    token_buckets: tuple[int, ...] = ()
    """The text lengths to pad to, so that compiled layers and CUDA graphs meet only a few shapes."""
    cuts_long_prompts = False
    """For warming up only: force every batch into the one bucket, even if that cuts its prompts short."""
    pinned_copies = False
    """Whether inputs go to the GPU through pinned memory, which lets the CPU run on during the copy."""

    def __init__(self, config: Pi05Config) -> None:
        super().__init__()
        self.config = config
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

    @property
    def device(self) -> torch.device:
        return self.action_head.output.weight.device

    def add_lora(self, rank: int, expert_rank: int) -> None:
        lora.add_adapters(self.prefix, rank)
        lora.add_adapters(self.expert, expert_rank)

    def set_trainable(self, part: Trainable) -> None:
        """Freeze all but `part`. No backward pass enters a frozen prefix, unless a soft prompt is learning in it."""
        if part not in TRAINABLE:
            raise SettingsError(f"Unknown part to train: {part!r}.", choices_hint(part, TRAINABLE))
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

    def forward(self, observation: Observation, targets: Targets, noise: FlowNoise) -> Losses:
        """The flow-matching losses of a batch."""
        self._check_chunks(observation, noise)
        self._check_chunks(observation, targets)
        context = self._encode_prefix(self.prepare(observation))
        targets, noise = targets.map(self.to_device), noise.map(self.to_device)
        time = noise.time[..., None, None]
        noisy_tracks = None
        if targets.tracks is not None and noise.tracks is not None:
            noisy_tracks = torch.lerp(targets.tracks, noise.tracks, time)
        predicted = self._predict(context, torch.lerp(targets.actions, noise.actions, time), noisy_tracks, noise.time)

        def loss(prediction: Tensor, clean: Tensor, start: Tensor, mask: Tensor) -> Tensor:
            wanted = clean if self.config.prediction == "sample" else start - clean
            mask = mask.expand_as(wanted)
            return ((prediction - wanted).square() * mask).sum(dim=(-2, -1)) / mask.sum(dim=(-2, -1)).clamp(min=1)

        action_loss = loss(predicted.actions, targets.actions, noise.actions, targets.action_mask[..., None])
        if predicted.tracks is None or targets.tracks is None or noise.tracks is None:
            return Losses(action_loss, None)
        track_mask = targets.action_mask[..., None] if targets.track_mask is None else targets.track_mask
        return Losses(action_loss, loss(predicted.tracks, targets.tracks, noise.tracks, track_mask))

    @torch.no_grad()
    def sample(
        self, observation: Observation, noise: FlowNoise, guidance: Guidance | None = None, *, steps: int | None = None
    ) -> Chunks:
        """Actions, and tracks if there is a track head, by Euler steps from `noise`."""
        self._check_chunks(observation, noise)
        guidance = None if guidance is None else guidance.map(self.to_device)
        return self.denoise(self.prepare(observation), noise.map(self.to_device), guidance, steps=steps)

    def prepare(self, observation: Observation) -> Observation:
        """`observation` trimmed and on the model's device. The image masks stay where they can be read for free."""
        if self.cuts_long_prompts:
            kept = torch.arange(observation.tokens.shape[1]) < self.token_buckets[0]
            observation = dataclasses.replace(observation, token_mask=observation.token_mask & kept)
        trimmed = observation.trimmed(self.token_buckets)
        moved = dataclasses.replace(trimmed, image_masks={}, state=None).map(self.to_device)
        return dataclasses.replace(moved, image_masks=trimmed.image_masks)

    def to_device(self, tensor: Tensor) -> Tensor:
        if self.pinned_copies and tensor.is_cpu:
            return tensor.contiguous().pin_memory().to(self.device, non_blocking=True)
        return tensor.to(self.device)

    @torch.no_grad()
    def denoise(
        self, observation: Observation, noise: FlowNoise, guidance: Guidance | None = None, *, steps: int | None = None
    ) -> Chunks:
        """`sample` for prepared inputs. It never copies to or from the CPU, so a CUDA graph can capture it."""
        context = self._encode_prefix(observation)
        actions, tracks = noise.actions, noise.tracks
        steps = steps or self.config.sampling_steps

        def advance(chunk: Tensor, prediction: Tensor, time: float, guidance: Guidance | None = None) -> Tensor:
            velocity = (chunk - prediction) / time if self.config.prediction == "sample" else prediction
            if guidance is not None:
                velocity = guidance.steer(chunk, velocity, time, steps)
            return chunk - velocity / steps

        for step in range(steps):
            time = 1 - step / steps
            predicted = self._predict(context, actions, tracks, torch.full_like(noise.time, time))
            actions = advance(actions, predicted.actions, time, guidance)
            if tracks is not None and predicted.tracks is not None:
                tracks = advance(tracks, predicted.tracks, time)
        return Chunks(actions, tracks)

    def sample_actions(self, observation: Observation, noise: FlowNoise, *, steps: int | None = None) -> Tensor:
        return self.sample(observation, noise, steps=steps).actions

    def _check_chunks(self, observation: Observation, chunks: Targets | FlowNoise) -> None:
        config, name = self.config, type(chunks).__name__
        if observation.speed.ndim > 1 and config.speed_integration != "modulation":
            raise SettingsError(
                f"Several speeds cannot share a prefix with speed integration {config.speed_integration!r}.",
                "Use --data.speed-integration modulation.",
            )
        for part, width in (("actions", config.action_dim), ("tracks", config.track_head_dim)):
            tensor = getattr(chunks, part)
            expected = (*observation.speed.shape, config.action_horizon, width) if width else None
            actual = None if tensor is None else tuple(tensor.shape)
            if actual != expected:
                raise SettingsError(f"{name}.{part} has shape {actual}, but this model expects {expected}.")
            if tensor is not None and tensor.dtype != torch.float32:
                raise SettingsError(
                    f"{name}.{part} is {tensor.dtype}, but the model's inputs must stay float32.",
                    "Under FSDP, set cast_forward_inputs=False.",
                )

    def _encode_prefix(self, observation: Observation) -> _Context:
        x_BSW, present_BS = self._embed_prefix(observation)
        rotary = rotary_angles(present_BS.cumsum(dim=1) - 1, self.config.head_dim)
        keys_and_values = []
        for layer in self.prefix:
            x_BSW, keys, values = layer(x_BSW, rotary, present_BS[:, None, None, :])
            keys_and_values.append((keys, values))
        speed_BV = observation.speed.reshape(len(present_BS), -1)
        speed_condition = None if self.speed_modulation is None else self.speed_modulation(speed_BV)
        return _Context(keys_and_values, *self._expert_layout(present_BS, speed_BV.shape[1]), speed_condition)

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

    def _expert_layout(self, present_BS: Tensor, speeds: int) -> tuple[Tensor, Tensor]:
        """Positions and attention mask of the expert's tokens: for each speed, its tracks and then its actions."""
        config = self.config
        length = config.action_horizon * (1 if self.track_head is None else 2)
        index = torch.arange(speeds * length, device=self.device)
        chunk, step = index // length, index % length
        part = step // config.action_horizon
        rotary = rotary_angles(present_BS.sum(dim=1, keepdim=True) + step, config.head_dim)
        among_themselves = (chunk[:, None] == chunk) & (part[:, None] >= part)
        mask = torch.cat(
            [present_BS[:, None].expand(-1, len(index), -1), among_themselves.expand(len(present_BS), -1, -1)], dim=2
        )
        return rotary, mask.repeat_interleave(config.heads // config.kv_heads, dim=1)[:, None]

    def _predict(self, context: _Context, actions: Tensor, tracks: Tensor | None, time: Tensor) -> Chunks:
        horizon = self.config.action_horizon
        x = self.action_head.embed(actions)
        if self.track_head is not None and tracks is not None:
            x = torch.cat([self.track_head.embed(tracks), x], dim=-2)
        # Under autocast this keeps the residual stream in float32, as the prefix's is.
        x_BVTW = x.reshape(len(x), -1, *x.shape[-2:]).to(self.action_head.input.weight.dtype)
        condition_BVW = self.time(time.reshape(len(x), -1))
        if context.speed_condition is not None:
            condition_BVW = condition_BVW + context.speed_condition
        for layer, (keys, values) in zip(self.expert, context.keys_and_values, strict=True):
            x_BVTW = layer(x_BVTW, condition_BVW, context.rotary, context.mask, keys, values)
        hidden = self.expert_norm(x_BVTW, condition_BVW)[0].reshape(x.shape)
        return Chunks(
            self.action_head.read(hidden[..., -horizon:, :]),
            None if self.track_head is None else self.track_head.read(hidden[..., :horizon, :]),
        )
