"""The model with its optimiser and its moving average, on one process or spread over several."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor

from robostage.train.checkpoint import STATE_FILE, Checkpoint, CheckpointError
from robostage.train.configs import TrainConfig
from robostage.train.model import FlowNoise, Observation, Pi05, Targets, build_model
from robostage.train.training.memory import MemoryPlan
from robostage.train.training.saver import Snapshot
from robostage.train.training.world import World

LOSS_NAMES = ("loss", "action_loss", "track_loss")

_MOMENTS = ("exp_avg", "exp_avg_sq")


def load_model(config: TrainConfig, weights: Path | None, device: torch.device) -> Pi05:
    dtype = torch.bfloat16 if config.precision == "bfloat16" else torch.float32
    model = build_model(config.model, weights, seed=config.seed, device=device, dtype=dtype)
    model.set_trainable(config.trainable)
    return model


def average_weight(decay: float, step: int) -> float:
    """The share of the average that the weights after `step` updates take.

    Early on it is larger than 1 - `decay`, or a short run's average would be mostly its starting point.
    """
    return max(1 - decay, 9 / (9 + step))


class Learner:
    def __init__(
        self, model: Pi05, config: TrainConfig, plan: MemoryPlan, world: World, compile_mode: str | None
    ) -> None:
        self._model, self._config, self._plan, self._world = model, config, plan, world
        model.set_checkpointing(plan.checkpointing)
        if compile_mode:
            model.compile_layers(compile_mode)
        self._network: Any = self._shard(model) if plan.shards > 1 else world.accelerator.prepare_model(model)
        self._trained = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
        adamw = config.optimizer
        self._optimizer = torch.optim.AdamW(
            self._trained.values(),
            betas=(adamw.b1, adamw.b2),
            eps=adamw.eps,
            weight_decay=adamw.weight_decay,
            fused=True,
        )
        # Always float32: in bf16, a thousandth of a small change rounds to nothing.
        self._average = {
            name: weight.detach().to(torch.float32, copy=True)
            for name, weight in self._trained.items()
            if config.ema_decay is not None
        }

    def _shard(self, model: Pi05) -> nn.Module:
        """FSDP2 on accelerate's processes. Its plugin does nothing on a CPU, so these calls could not be tested."""
        replicas, shards = self._world.size // self._plan.shards, self._plan.shards
        shape, names = ((replicas, shards), ("replicate", "shard")) if replicas > 1 else ((shards,), ("shard",))
        mesh = init_device_mesh(self._world.device.type, shape, mesh_dim_names=names)
        gathered = torch.bfloat16 if self._config.precision == "mixed" else None
        # The embeddings and the heads, which are outside the layers, stay float32 as they do under DDP.
        for module, dtype in [*((layer, gathered) for layer in model.layers()), (model, None)]:
            policy = MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
            fully_shard(module, mesh=mesh, mp_policy=policy, reshard_after_forward=True)
        return model

    def _pieces(self, observation: Observation, targets: Targets, noise: FlowNoise) -> list[tuple[Any, ...]]:
        size = self._plan.piece_size
        rows = (slice(start, start + size) for start in range(0, len(noise.time), size))
        return [(observation[part], targets[part], noise[part]) for part in rows]

    def _summed_losses(self, network: nn.Module, piece: tuple[Any, ...]) -> Tensor:
        """The losses of `LOSS_NAMES`, added over the samples."""
        config, device = self._config, self._world.device
        # Each weight is cast once anyway, and the cache would keep every bf16 copy alive despite checkpointing.
        with torch.autocast(device.type, torch.bfloat16, enabled=config.precision != "float32", cache_enabled=False):
            losses = network(*piece)
        actions, tracks = (
            torch.zeros((), device=device) if loss is None else loss.reshape(len(loss), -1).mean(dim=1).sum()
            for loss in losses
        )
        return torch.stack([config.action_loss_weight * actions + config.track_loss_weight * tracks, actions, tracks])

    def backward(self, observation: Observation, targets: Targets, noise: FlowNoise) -> Tensor:
        """Work out the gradients of the whole batch from this process's rows, and return those rows' summed losses."""
        pieces = self._pieces(observation, targets, noise)
        total = torch.zeros(len(LOSS_NAMES), device=self._world.device)
        for piece in pieces:
            # DDP need only average after the last piece. FSDP does so after each, or it would hold whole gradients.
            local_only = piece is not pieces[-1] and self._plan.shards == 1
            with self._world.accelerator.no_sync(self._network) if local_only else nullcontext():
                losses = self._summed_losses(self._network, piece)
                (losses[0] / len(noise.time)).backward()
            total += losses.detach()
        return total

    @torch.no_grad()
    def measure(self, observation: Observation, targets: Targets, noise: FlowNoise) -> Tensor:
        """The summed losses of this process's rows, with no gradients."""
        pieces = self._pieces(observation, targets, noise)
        return torch.stack([self._summed_losses(self._model, piece) for piece in pieces]).sum(dim=0)

    def clip_gradients(self) -> Tensor:
        """Return the norm that the gradients had."""
        gradients = [_local(weight.grad) for weight in self._trained.values() if weight.grad is not None]
        norm = torch.stack(torch._foreach_norm(gradients, dtype=torch.float32)).norm()
        if self._plan.shards > 1:
            norm = (self._world.sum(norm.square()) * (self._plan.shards / self._world.size)).sqrt()
        torch._foreach_mul_(gradients, (self._config.optimizer.clip_gradient_norm / (norm + 1e-6)).clamp(max=1))
        return norm

    @torch.no_grad()
    def update(self, step: int, learning_rate: float) -> None:
        """Apply the gradients, which makes `step` updates in all."""
        self._optimizer.param_groups[0]["lr"] = learning_rate
        self._optimizer.step()
        self._optimizer.zero_grad()
        if self._config.ema_decay is not None:
            share = average_weight(self._config.ema_decay, step)
            for name, average in self._average.items():
                _local(average).lerp_(_local(self._trained[name]).float(), share)

    @contextmanager
    def averaged(self) -> Iterator[None]:
        """Within the block the model has the weights that a checkpoint would give."""
        with torch.no_grad():
            # Gradients are freed between steps, so these copies fit in their memory.
            live = {name: self._trained[name].clone() for name in self._average}
            for name, average in self._average.items():
                self._trained[name].copy_(average)
            yield
            for name, weight in live.items():
                self._trained[name].copy_(weight)

    def _state(self) -> dict[str, Tensor]:
        """What resuming needs besides the weights to use."""
        state: dict[str, Tensor] = {f"weights/{name}": self._trained[name] for name in self._average}
        for name, weight in self._trained.items():
            state |= {f"{moment}/{name}": self._optimizer.state[weight][moment] for moment in _MOMENTS}
        return state

    @torch.no_grad()
    def snapshot(self) -> Snapshot:
        """Whole tensors, so that any number of processes can resume. All take part, and only the lead gets them."""

        def collect(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
            whole = ((name, x.full_tensor() if isinstance(x, DTensor) else x) for name, x in tensors.items())
            return {name: x.to("cpu", copy=True).contiguous() for name, x in whole if self._world.is_lead}

        return Snapshot(collect(dict(self._model.named_parameters()) | self._average), collect(self._state()))

    @torch.no_grad()
    def restore(self, checkpoint: Checkpoint) -> None:
        """Take up `checkpoint`'s training state. The model must have been loaded from its weights."""
        for weight in self._trained.values():
            step = torch.tensor(checkpoint.step, dtype=torch.float32, device=self._world.device)
            self._optimizer.state[weight] = {"step": step, **{moment: torch.zeros_like(weight) for moment in _MOMENTS}}
        _load_into(self._average, checkpoint.weights_path)
        _load_into(self._state(), checkpoint.path / STATE_FILE)


def _local(tensor: Tensor) -> Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def _load_into(tensors: dict[str, Tensor], path: Path) -> None:
    try:
        with safe_open(path, framework="pt") as file:
            for name, tensor in tensors.items():
                saved = file.get_tensor(name)
                if isinstance(tensor, DTensor):
                    saved = distribute_tensor(saved, tensor.device_mesh, tensor.placements, src_data_rank=None)
                tensor.copy_(saved)
    except (SafetensorError, FileNotFoundError) as error:
        raise CheckpointError(
            f"The run cannot be resumed, since {path} is missing or damaged ({error}).",
            f"Restore it, or start a run of another name from these weights: --pytorch-weight-path {path.parent}",
        ) from error
