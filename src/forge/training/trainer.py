"""One rank of the trainer."""

import random
import time
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from forge.config.model import ModelSpec, weights_checksum
from forge.config.schema import REFERENCE, TrainingConfig
from forge.errors import InputError, RunError
from forge.models import lora
from forge.models.device import to_device
from forge.models.loading import weights_of
from forge.models.packing import MicroBatch, shard_batch
from forge.models.towers import towers_of
from forge.models.truncation import distribution_of
from forge.moe.layers import expert_layer
from forge.moe.replay import RouterReplay
from forge.observability import Reduce, Tracer, notice, record_metric
from forge.observability.metrics import Records, absorb, metric_scope
from forge.rl.objective import ModelOutput, Objective
from forge.rl.types import Batch, Group, RankBatch
from forge.training import checkpoint, outputs, parallel
from forge.training.accumulation import Accumulation, PassResult
from forge.training.checkpoint_format import State
from forge.training.flops import FlopCounter, matmul_rate
from forge.training.optimizer import Optimizer, Update
from forge.training.parallel import shard_of
from forge.training.passes import Passes
from forge.training.untrained_tokens import require_learnable_tokens
from forge.training.world import World
from forge.weights.buckets import Shard


class Trainer:
    """Every method is collective: all ranks call it, with the same arguments or each with its own `RankBatch`."""

    def __init__(self, config: TrainingConfig, spec: ModelSpec, world: World, objective: Objective) -> None:
        objective.setup(world.device)
        self._temperature, self._truncation = distribution_of(config)
        self._config = config
        self._spec = spec
        self._world = world
        self._objective = objective
        self.lm = parallel.load_sharded(spec, config.trainer, world, trained=True, seed=config.seed)
        self.starting_checksum = weights_checksum(spec.folder) if spec.random_seed is None and not world.rank else None
        """On rank 0, the checksum of the files that hold the tensors which are not trained."""
        self.passes = Passes(self.lm, config.trainer, world)
        self._reports = world.rank % self.lm.context_size == 0
        """Of ranks that share their micro-batches, and so compute the same loss, the first reports it."""
        self._replay = RouterReplay(self.lm.model, world.device) if config.trainer.router_replay else None
        self._flops = FlopCounter(self.lm.model)
        self._optimizer = Optimizer(self.lm, config.trainer.optimizer, config.steps, world)
        self._matmul_rate = matmul_rate(world.device, getattr(torch, spec.dtype))
        self.skipped_in_a_row = 0
        self._ahead: Accumulation | None = None
        self.passes.warm_up(spec.max_tokens, self._temperature, objective.entropy_gradient, self._truncation)
        if world.device.type == "cuda":
            self.state()  # It makes the moments now: a micro-batch can be split if memory runs out, and they cannot.

    def accumulate(self, work: RankBatch) -> None:
        """Add the gradient of some groups ahead of their batch. The first part's totals stand in for the step's."""
        began, ahead = time.perf_counter(), self._continued(work)
        if not ahead.parts:
            self._seed(work.step)
        with metric_scope(ahead.records):
            self._compute(ahead, work.groups, work.step - 1)
        ahead.parts, ahead.seconds = ahead.parts + 1, ahead.seconds + time.perf_counter() - began
        self._ahead = ahead

    def train_step(self, work: Batch | Sequence[RankBatch]) -> None:
        """Takes a whole batch, or this rank's part of each of its updates."""
        updates = self._own(work, self._config.updates_per_batch) if isinstance(work, Batch) else work
        began, step, tokens, flops = time.perf_counter(), updates[0].step, 0.0, 0.0
        if self._ahead and updates[0].parts_before:
            began -= self._ahead.seconds
        else:
            self._seed(step)
        if step == 1 and self._config.trainer.lora.rank and not self._config.online:  # A policy can write its targets.
            groups = [group for update in updates for group in update.groups]
            require_learnable_tokens(self.lm.model, self._world, self._spec, groups)
        for number, own in enumerate(updates):
            with Tracer("rl_trainer_perf/step", track_memory=True) as tracer:
                computed, operations, loss = self.backward(own, is_first=not number)
                tracer.step("forward_backward")
                update = self._optimizer.step(step, loss, number)
                tracer.step("optimizer_step")
            tokens, flops = tokens + computed, flops + operations
            record_metric(self._objective.metric, loss / len(updates), Reduce.SUM)
            self._note_update(step, update)
        seconds = time.perf_counter() - began
        record_metric("rl_trainer/tokens_per_s", tokens / seconds, Reduce.SUM)
        record_metric("rl_trainer/mfu", flops / seconds / self._matmul_rate)
        self._record_expert_load()

    def _seed(self, step: int) -> None:
        """So a step's random numbers do not depend on the steps before it, and a checkpoint needs no state of them."""
        share = self._world.rank // self.lm.context_size
        torch.manual_seed(random.Random(f"{self._config.seed}/{step}/{share}").getrandbits(63))

    def _own(self, batch: Batch, updates: int) -> list[RankBatch]:
        return shard_batch(batch, self._objective, self._config.trainer, self._world.size, updates)[self._world.rank]

    def _note_update(self, step: int, update: Update) -> None:
        if self._world.rank == 0:
            record_metric("rl_trainer/count_training_steps", not update.skipped_for, Reduce.SUM)
            record_metric("faults/count_skipped_steps", bool(update.skipped_for), Reduce.SUM)
            record_metric("rl_trainer/learning_rate", update.rate)
            record_metric("rl_trainer/grad_norm", update.norm)
        self.skipped_in_a_row = self.skipped_in_a_row + 1 if update.skipped_for else 0
        if not update.skipped_for:
            return
        if self.skipped_in_a_row >= (limit := self._config.recovery.max_skipped_steps):
            raise RunError(
                f"step {step} has {update.skipped_for}, and with it recovery.max_skipped_steps={limit} steps in a row "
                "were not finite; they did not change the weights"
            )
        if self._world.rank == 0:
            notice(f"step {step} is skipped, as it has {update.skipped_for}")

    def _record_expert_load(self) -> None:
        own = [layer.take_load() for layer in map(expert_layer, self.lm.modules()) if layer]
        for by_rank in zip(*self._world.gather(own), strict=True) if own else ():
            load = torch.stack(by_rank).sum(0).double()
            record_metric("moe/max_expert_load", load.max() / load.mean(), Reduce.MAX)
            record_metric("moe/idle_expert_fraction", (load == 0).double().mean())

    def backward(self, work: Sequence[Group] | RankBatch, is_first: bool = True) -> tuple[float, float, float]:
        """Compute the gradient of one update's loss. Returns this rank's tokens, FLOPs and part of the loss."""
        own = work if isinstance(work, RankBatch) else self._own(Batch(0, tuple(work)), 1)[0]
        if (done := self._continued(own)).parts:
            done.rescale(self.lm, self._objective, own.totals)
            absorb(done.records)
        self._compute(done, own.groups, own.step - 1 if is_first else None)
        results = self._report(done)
        parallel.finish_gradients(self.lm)
        if self._replay:
            self._check_replay(self._replay)
        return results

    def _continued(self, work: RankBatch) -> Accumulation:
        """The parts that `work` follows. Any others are discarded."""
        ahead, self._ahead = self._ahead, None
        if not work.parts_before:
            self.lm.zero_grad()
            self._forget_tally()
            if ahead:
                self.passes.forget_expert_load()
            return Accumulation(work.step, work.totals)
        if not ahead or (ahead.step, ahead.parts) != (work.step, work.parts_before):
            raise ValueError(f"the trainer does not hold just the first {work.parts_before} parts of step {work.step}")
        return ahead

    @torch.no_grad()
    def evaluate(self, batch: Batch) -> Records:
        """This rank's part of the objective's metrics on held-out groups, and of `avg_loss`. It changes nothing."""
        (own,) = self._own(batch, 1)
        with metric_scope(records := Records()):
            self._compute(done := Accumulation(own.step, own.totals), own.groups, batch.step)
            record_metric("avg_loss", self._report(done)[2], Reduce.SUM)
        self.passes.forget_expert_load()
        return records

    def _compute(self, done: Accumulation, groups: Sequence[Group], version: int | None) -> None:
        objective, on_device = self._objective, partial(to_device, dtype=torch.float32, device=self.lm.device)

        def start_over() -> list[Group]:
            done.clear()
            self._forget_tally()
            return done.groups

        def one_pass(microbatch: MicroBatch) -> PassResult:
            samples, episodes = ([getattr(one, name) for one in microbatch.members] for name in ("sample", "episode"))
            computed = self._own_reference(microbatch)
            with self._routed(microbatch):
                scores = self.lm(microbatch, self._temperature, objective.entropy_gradient, self._truncation)
                output = ModelOutput(scores[0], scores[1], samples, episodes, version, on_device, computed)
                part = objective(output, samples, done.totals) if samples else output.logprobs.sum() * 0
                if torch.is_grad_enabled():
                    # FSDP2 averages gradients over the ranks, and the loss is their sum.
                    (part * self._world.size).backward()
            return PassResult(len(microbatch), self._flops(microbatch), part.detach(), output.recorded)

        if self._replay and torch.is_grad_enabled():
            _require_routing(groups)
        done.groups += groups
        done.add(self.passes.run(groups, one_pass, start_over, sharded=True, unit=objective.unit))

    def _report(self, done: Accumulation) -> tuple[float, float, float]:
        if self._reports:
            done.record_means()
        tokens, flops = sum(one.tokens for one in done.results), sum(one.flops for one in done.results)
        return tokens / self.lm.context_size, flops / self.lm.context_size, done.loss if self._reports else 0.0

    def _forget_tally(self) -> None:
        if self._replay:
            self._replay.take_tally()

    @torch.no_grad()
    def _own_reference(self, microbatch: MicroBatch) -> dict[str, torch.Tensor]:
        """With LoRA the starting model is this one with its adapters off."""
        if not (self._config.needs_reference and self._config.trainer.lora.rank):
            return {}
        with lora.adapters_off(self.lm):
            return {REFERENCE.value: self.lm(microbatch, self._temperature, truncation=self._truncation)[0]}

    def _routed(self, microbatch: MicroBatch) -> AbstractContextManager[None]:
        if self._replay and not self.lm.packs and self.lm.sequences_a_pass > 1:
            raise InputError(
                "trainer.router_replay=true, but this model cannot be packed, so it is replayed on one sample at a "
                f"time, and the loss needs all samples of each {self._objective.unit} together; set it to false"
            )
        routing, split = microbatch.routing, self.lm.split(microbatch)
        return (
            self._replay.following(routing, split.rows if split else None)
            if self._replay and routing
            else nullcontext()
        )

    def _check_replay(self, replay: RouterReplay) -> None:
        overruled, choices, strayed = replay.take_tally()
        # All ranks fail together, before any takes the step.
        for names in filter(None, self._world.gather(strayed)):
            raise RunError(
                f"trainer.router_replay=true, but {names[0]} got other tokens than the sampler sent there, "
                "so its router cannot be replayed"
            )
        record_metric("moe/rerouted_fraction", overruled / max(choices, 1), count=choices)

    def shards(self) -> list[Shard]:
        """This rank's part of the current weights, as the policy takes them."""
        return outputs.own_shards(self.lm.model, self._world, self._spec, self._config.trainer.lora)

    def state(self) -> list[Shard]:
        """This rank's part of all that a checkpoint holds of the trainer. They are the live tensors, not copies."""
        model, shards = self.lm.model, []
        for name, weight in (
            lora.adapters_of(model) or outputs.without_frozen_towers(model, weights_of(model))
        ).items():
            own = shard_of(model, name, weight)
            shards.append(replace(own, name=checkpoint.MODEL + name))
            for key, tensor in self._optimizer.state_of(weight).items() if weight.requires_grad else ():
                shard = own if tensor.ndim else replace(own, start=(), full_shape=())
                shards.append(
                    replace(shard, name=f"{checkpoint.OPTIMIZER}{name}.{key}", tensor=tensor, dtype=tensor.dtype)
                )
        return shards

    def resume_from(self, state: State) -> None:
        """Refuse other starting weights if the passes use them. Otherwise only the export needs the first ones."""
        if (state.dtype, self._spec.dtype) == ("bfloat16", "float32") and not self._config.trainer.lora.rank:
            notice(
                f"step {state.step} was trained in bfloat16, and in float32 its weights may score far worse; "
                "set trainer.dtype=bfloat16 to go on with the same model"
            )
        if self.starting_checksum:
            if self._config.trainer.lora.rank or (self._spec.vision == "frozen" and towers_of(self.lm.model)):
                state.require_weights(self.starting_checksum, self._spec.folder)
            self.starting_checksum = state.inputs.get("weights") or self.starting_checksum

    def export(self, folder: Path) -> None:
        """Write the whole model, or the adapter, as a Hugging Face folder."""
        outputs.save(self.lm.model, self._world, self._spec, self._config, self.starting_checksum, folder)


def _require_routing(groups: Sequence[Group]) -> None:
    for group in groups:
        if any(sum(map(len, sample.routing)) != len(sample) - 1 for sample in group.samples):
            raise ValueError(f"trainer.router_replay=true, but {group.prompt.slot} lacks the experts of its tokens")
