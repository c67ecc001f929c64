"""Runs groups through the model in micro-batches, and in smaller ones if memory runs out.

A pass that fails may have added a part of its gradient, so all passes start again from no gradient.
"""

import gc
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np
import torch
from torch.distributed.fsdp import FSDPModule

from forge.config.schema import TrainerConfig
from forge.errors import MicroBatchTooLarge, RunError
from forge.models import compiling
from forge.models.causal_lm import CausalLM
from forge.models.loading import blocks_of
from forge.models.packing import MicroBatch, filler, pack
from forge.moe.layers import expert_layer
from forge.observability import Reduce, notice, record_metric
from forge.rl.objective import Unit
from forge.rl.types import Group
from forge.training.parallel import finish_passes
from forge.training.world import Collectives, World

T = TypeVar("T")


@dataclass(frozen=True)
class _Overflow:
    tokens: int
    """Of the micro-batch, on each rank that has a part of it."""
    smallest: bool
    """It was one unit of the objective, with as much recomputed as can be."""
    error: str


class Passes:
    """Every method is collective."""

    def __init__(self, lm: CausalLM, config: TrainerConfig, world: World) -> None:
        self._lm = lm
        self._config = config.resolved()
        self._world = world
        self._is_limited = False
        self._blocks = len(list(blocks_of(lm)))
        self._collectives = Collectives(lm, world.device)

    def warm_up(self, max_tokens: int, *settings: Any) -> None:
        """Compile now, while other roles start. `settings` are the model's further arguments."""
        if self._config.compile:
            budget = self._config.max_tokens_per_microbatch
            self._lm.recomputed_blocks = self._recomputed(budget)
            compiling.warm_up(self._lm, max_tokens, budget, *settings)
            finish_passes(self._lm)
            self._forget_gradients()

    def limit(self, tokens: int) -> None:
        """From now on a micro-batch has at most `tokens`, and a longer sequence recomputes blocks."""
        self._is_limited = True
        budget, recomputed = min(tokens, self._config.max_tokens_per_microbatch), self._config.activation_checkpointing
        self._config = replace(self._config, max_tokens_per_microbatch=budget, activation_checkpointing=recomputed or 0)

    def run(
        self,
        groups: Sequence[Group],
        one_pass: Callable[[MicroBatch], T],
        start_over: Callable[[], Sequence[Group]] | None = None,
        sharded: bool = False,
        unit: Unit = "sample",
    ) -> list[T]:
        """The result of each micro-batch that has samples.

        Every rank has all of `groups`, unless they have been `sharded`. No micro-batch splits a `unit`. After a failed
        attempt `start_over` gives the groups of the next: these, and any earlier ones whose gradient it has cost.
        """
        is_retry = False
        while True:
            results, overflow = self._attempt(self._pack(groups, sharded, unit), one_pass)
            finish_passes(self._lm)
            reports = self._world.gather((overflow, self._collectives.count()))
            if not (overflows := [one for one, _ in reports if one]):
                return results
            budget = min(self._halved(overflow, is_retry) for overflow in overflows)
            if len({count for _, count in reports}) > 1:  # Ranks that are out of step must never reduce a gradient.
                raise MicroBatchTooLarge(budget)
            self._split(overflows[0], budget)
            groups, is_retry = start_over() if start_over else groups, True

    @torch.no_grad()
    def logprobs(self, groups: Sequence[Group], **settings: Any) -> list[list[np.ndarray]]:
        """Each group's samples' log-probs, on every rank. `settings` are the model's further arguments."""
        own: dict[tuple[int, int], np.ndarray] = {}
        for microbatch, values in self.run(groups, lambda one: (one, self._lm(one, **settings)[0])):
            parts = values.cpu().split([member.sample.targets for member in microbatch.members])
            own |= {member.place: part.numpy() for member, part in zip(microbatch.members, parts, strict=True)}
        self.forget_expert_load()
        scored = {place: part for rank in self._world.gather(own) for place, part in rank.items()}
        return [[scored[number, index] for index in range(len(group.samples))] for number, group in enumerate(groups)]

    def _pack(self, groups: Sequence[Group], sharded: bool, unit: Unit) -> list[MicroBatch]:
        lm, world = self._lm, self._world
        budget = self._config.max_tokens_per_microbatch * lm.context_size if lm.packs else 0
        ranks, rank = (1, 0) if sharded else (world.size // lm.context_size, world.rank // lm.context_size)
        own = pack(groups, budget, ranks, rank, unit)
        counts, sequences = zip(*world.gather((len(own), max((len(one.spans) for one in own), default=1))), strict=True)
        lm.sequences_a_pass = max(sequences)
        # Every rank needs as many, since each joins the others' collectives.
        return own + [filler() for _ in range(max(*counts, 1) - len(own))]

    def _attempt(
        self, microbatches: list[MicroBatch], one_pass: Callable[[MicroBatch], T]
    ) -> tuple[list[T], _Overflow | None]:
        results, overflow = [], None
        for index, microbatch in enumerate(microbatches):
            is_last, joined = index == len(microbatches) - 1, self._collectives.count()
            try:
                result = self._one(filler() if overflow else microbatch, one_pass, is_last)
            except torch.OutOfMemoryError as error:
                if overflow:
                    raise
                overflow = self._overflow(microbatch, error)
            else:
                results += [result] if microbatch.members else []
                continue
            gc.collect()  # The failed pass's tensors are in cycles with its frames.
            if not isinstance(self._lm, FSDPModule):
                break
            # The peers are waiting in this pass's collectives, so it is made again on one token, from where it broke.
            self._reset_fsdp(overflow)
            with self._collectives.skipping(self._collectives.count() - joined):
                self._one(filler(), one_pass, is_last)
        return results, overflow

    def _one(self, microbatch: MicroBatch, one_pass: Callable[[MicroBatch], T], is_last: bool) -> T:
        lm = self._lm
        lm.recomputed_blocks = self._recomputed(self._tokens(microbatch))
        if isinstance(lm, FSDPModule):
            lm.set_requires_gradient_sync(is_last or not self._config.defer_fsdp_grad_sync)
        result = one_pass(microbatch)
        if isinstance(lm, FSDPModule) and not torch.is_grad_enabled():
            finish_passes(lm)  # So that every pass has the same collectives, as it has with a backward pass.
        return result

    def _tokens(self, microbatch: MicroBatch) -> int:
        return -(-len(microbatch) // self._lm.context_size)

    def _recomputed(self, tokens: int) -> int:
        return self._config.recomputed_blocks(self._blocks, tokens) if torch.is_grad_enabled() else 0

    def _overflow(self, microbatch: MicroBatch, error: Exception) -> _Overflow:
        frugal = self._lm.recomputed_blocks == self._blocks or not torch.is_grad_enabled()
        alone = microbatch.units == 1
        smallest = (alone and frugal) or len(microbatch) == 1 or self._config.max_tokens_per_microbatch == 1
        return _Overflow(self._tokens(microbatch), smallest, str(error))

    def _reset_fsdp(self, overflow: _Overflow) -> None:
        """Exchanges of tokens have sizes that only the failed pass knew, and torch 2.11 cannot leave a pass."""
        parallelism = self._config.parallelism
        if parallelism.ep > 1 or parallelism.cp > 1 or not hasattr(self._lm, "reset_iter_state"):
            raise MicroBatchTooLarge(self._halved(overflow, is_retry=self._is_limited))
        self._lm.reset_iter_state()  # type: ignore[operator]

    def _halved(self, overflow: _Overflow, is_retry: bool) -> int:
        if overflow.smallest and is_retry:
            raise RunError(f"one sequence of {overflow.tokens} tokens runs out of memory: {overflow.error}")
        return max(1, min(overflow.tokens, self._config.max_tokens_per_microbatch) // 2)

    def _split(self, overflow: _Overflow, budget: int) -> None:
        self.limit(budget)
        self._forget_gradients()
        if self._world.rank == 0:
            record_metric("faults/count_microbatch_splits", 1, Reduce.SUM)
            notice(
                f"a micro-batch of {overflow.tokens} tokens ran out of memory, so they now have at most {budget}; "
                "the result is the same"
            )

    def _forget_gradients(self) -> None:
        if torch.is_grad_enabled():
            self._lm.zero_grad()
            self.forget_expert_load()

    def forget_expert_load(self) -> None:
        for layer in filter(None, map(expert_layer, self._lm.modules())):
            layer.take_load()
