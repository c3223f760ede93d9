"""A model and its optimiser, on one rank or spread over several: gradients, updates, snapshots and restoring."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from robostage.train.checkpoint import STATE_FILE, Checkpoint
from robostage.train.model.base import Model
from robostage.train.objectives.base import Objective, Rows
from robostage.train.training import shards as saved_shards
from robostage.train.training.memory import StepPlan
from robostage.train.training.optimizer import Optimizer
from robostage.train.training.ranks import Ranks
from robostage.train.training.reference import Reference
from robostage.train.training.saver import Snapshot


class Learner:
    """`shards` is the number of ranks over which FSDP splits the model, or 1 for DDP or a single process."""

    def __init__(
        self, model: Model, objective: Objective[Any], ranks: Ranks, *, shards: int = 1, fused: bool = True
    ) -> None:
        self.model, self.objective, self.shards = model, objective, shards
        self._config, self._ranks = objective.config, ranks
        self._network: nn.Module = model
        if shards > 1:
            self._shard()
        elif ranks.world_size > 1:
            self._network = DistributedDataParallel(model, gradient_as_bucket_view=True, broadcast_buffers=False)
        self._sharded = [module for module in model.modules() if isinstance(module, FSDPModule)]
        trained = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
        self.optimizer = Optimizer(trained, self._config, fused=fused)
        self._reference = Reference(trained if objective.needs_reference else {})
        self.follow(StepPlan(self._config.batch_size))

    def _shard(self) -> None:
        replicas, shards = self._ranks.world_size // self.shards, self.shards
        shape, names = ((replicas, shards), ("replicate", "shard")) if replicas > 1 else ((shards,), ("shard",))
        mesh = init_device_mesh(self._ranks.device.type, shape, mesh_dim_names=names)
        gathered = torch.bfloat16 if self._config.precision == "mixed" else None
        # FSDP gathers all of a layer in one dtype. So the few weights that must stay float32 are whole on every rank.
        whole = self.model.float32_parameters() if self._config.precision != "float32" else set()
        # The embeddings, which are outside the layers, keep their dtype as they do under DDP.
        for module, dtype in [*((layer, gathered) for layer in self.model.layers()), (self.model, None)]:
            policy = MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
            fully_shard(module, mesh=mesh, mp_policy=policy, reshard_after_forward=True, ignored_params=whole)

    def follow(self, plan: StepPlan) -> None:
        self.plan = plan
        self.model.set_checkpointing(plan.checkpointing)
        for module in self._sharded:
            module.set_reshard_after_forward(not plan.gather_once, recurse=False)

    def backward(self, batch: Rows) -> Tensor:
        """Work out the whole batch's gradients from this rank's rows, and return the sums of those rows' losses."""
        micro_batches, sums = self._micro_batches(batch), []
        for micro_batch in micro_batches:
            with self._reducing(micro_batch is micro_batches[-1]):
                losses = self._summed_losses(self._network, micro_batch)
                (losses[0] / len(batch)).backward()
            sums.append(losses.detach())
        if self.shards > 1:
            self._ranks.average(self.optimizer.gradients(sharded=False))
        return sum(sums[1:], sums[0])

    def gradient_norm(self) -> Tensor:
        whole, sharded = self.optimizer.gradients(sharded=False), self.optimizer.gradients(sharded=True)
        norms = list(torch._foreach_norm(whole, dtype=torch.float32)) if whole else []
        if sharded:
            own = torch.stack(torch._foreach_norm(sharded, dtype=torch.float32)).norm()
            norms.append((self._ranks.sum(own.square()) * (self.shards / self._ranks.world_size)).sqrt())
        return torch.stack(norms).norm()

    def train_step(self, batch: Rows, step: int) -> Tensor:
        """Make update number `step`. Return, unread, the rows' summed losses and then the gradient's norm."""
        # Nothing in PI0.5 uses torch's global generator, but a layer with dropout would, and must resume exactly.
        torch.manual_seed(hash((self._config.seed, step, self._ranks.rank)))
        losses, norm = self.backward(batch), self.gradient_norm()
        self.optimizer.update(step, self._config.lr_schedule.at(step - 1, self._config.num_train_steps), norm)
        return torch.cat([losses, norm[None]])

    @torch.no_grad()
    def measure(self, batch: Rows) -> Tensor:
        """The summed losses of this rank's rows, with no gradients."""
        self.model.eval()
        micro_batches = self._micro_batches(batch)
        sums = [self._summed_losses(self.model, micro_batch) for micro_batch in micro_batches]
        self.model.train()
        for module in self._sharded:
            module.reshard()  # no backward pass follows, which would free the gathered weights
        return torch.stack(sums).sum(dim=0)

    def _micro_batches(self, batch: Rows) -> list[Rows]:
        size = self.plan.micro_batch
        micro_batches = [batch[start : start + size] for start in range(0, len(batch), size)]
        if not self.objective.needs_reference:
            return micro_batches
        with self._reference.in_place(), self._autocast():
            micro_batches = [self.objective.with_reference(self.model, rows) for rows in micro_batches]
            for module in self._sharded:
                module.reshard()  # or the next pass would reuse the starting weights that were gathered
        return micro_batches

    def _autocast(self) -> AbstractContextManager[object]:
        # Each weight is cast once anyway, and the cache would keep every bf16 copy alive despite checkpointing.
        in_bf16 = self._config.precision != "float32"
        return torch.autocast(self._ranks.device.type, torch.bfloat16, enabled=in_bf16, cache_enabled=False)

    def _summed_losses(self, network: nn.Module, batch: Rows) -> Tensor:
        """The weighted total, and then each of the objective's losses, all added over the rows."""
        with self._autocast():
            losses = self.objective.losses(network, batch)
        weights = self.objective.weights
        sums = [losses[name].sum() for name in weights]
        total = torch.stack([weight * loss for weight, loss in zip(weights.values(), sums, strict=True)]).sum()
        return torch.stack([total, *sums])

    @contextmanager
    def _reducing(self, is_last: bool) -> Iterator[None]:
        """The ranks average their gradients after a step's last micro-batch. FSDP does so after each, to save memory,
        unless the plan keeps the whole weights and gradients on every rank."""
        for module in self._sharded:
            module.set_requires_gradient_sync(is_last or not self.plan.gather_once, recurse=False)
            module.set_reshard_after_backward(is_last or not self.plan.gather_once, recurse=False)
        network = self._network
        with network.no_sync() if isinstance(network, DistributedDataParallel) and not is_last else nullcontext():
            yield

    @torch.no_grad()
    def snapshot(self, *, with_frozen: bool) -> Snapshot:
        """This rank's part of a save: its own shards, and on rank 0 also what is not sharded. No rank waits."""

        def collect(tensors: Mapping[str, Tensor], copy: bool = True) -> dict[str, Tensor]:
            return {
                name: saved_shards.local_part(tensor).detach().to("cpu", copy=copy).contiguous()
                for name, tensor in tensors.items()
                if self._ranks.rank < (self.shards if isinstance(tensor, DTensor) else 1)
            }

        frozen = {name: weight for name, weight in self.model.named_parameters() if not weight.requires_grad}
        changing = {name: tensor for name, tensor in self.model.state_dict().items() if name not in frozen}
        return Snapshot(
            weights=collect(changing | self.optimizer.ema),
            state=collect(self.optimizer.state() | self._reference.state()),
            frozen=collect(frozen, copy=False) if with_frozen else {},  # they never change, so need no copy
        )

    @torch.no_grad()
    def restore(self, checkpoint: Checkpoint) -> None:
        """Take up `checkpoint`'s training state. The model must have been loaded from its weights."""
        self.optimizer.set_step(checkpoint.step)
        saved_shards.restore(self.optimizer.ema, checkpoint.weights_path)
        saved_shards.restore(self.optimizer.state() | self._reference.state(), checkpoint.path / STATE_FILE)
