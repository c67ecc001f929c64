"""The embedded engine's two ways to decode. Each `step` takes what it can from the waiting groups."""

from collections import deque
from collections.abc import Sequence
from functools import partial
from itertools import takewhile
from typing import Protocol

import torch
from torch import Tensor
from transformers import GenerationConfig

from forge.errors import InputError
from forge.generation.engine import Request
from forge.generation.graphs import StepGraphs
from forge.generation.kv_cache import KVCache
from forge.generation.sampling import Sample, extend, note_experts, note_prompt_experts
from forge.moe.recording import Routed
from forge.observability import notice
from forge.training.causal_lm import CausalLM
from forge.training.packing import MicroBatch, Span

# Prompts are prefilled together up to this many tokens; a longer one goes alone.
PREFILL_TOKENS = 8192


class Decoder(Protocol):
    def step(self, waiting: deque[Sequence[Sample]], version: int, routed: Routed | None = None) -> None: ...


class BatchingDecoder:
    """Continuous batching: groups join between steps with one prefill each, and finished rows leave."""

    def __init__(self, lm: CausalLM, max_rows: int) -> None:
        self._lm = lm
        self._max_rows = max_rows
        self._cache = KVCache(lm.device)
        self._forward = partial(_forward, lm, self._cache)
        self._graphs: StepGraphs | None = None
        self.rows: list[Sample] = []

    def step(self, waiting: deque[Sequence[Sample]], version: int, routed: Routed | None = None) -> None:
        if groups := self._admit(waiting):
            self._prefill(groups, version, routed)
        else:
            self._decode(version, routed)
        self._retire()

    def _admit(self, waiting: deque[Sequence[Sample]]) -> list[Sequence[Sample]]:
        groups: list[Sequence[Sample]] = []
        rows, tokens = len(self.rows), 0
        while waiting:
            prompt = len(waiting[0][0].request.prompt_ids)
            if (rows and rows + len(waiting[0]) > self._max_rows) or (tokens and tokens + prompt > PREFILL_TOKENS):
                break
            groups.append(waiting.popleft())
            rows, tokens = rows + len(groups[-1]), tokens + prompt
        return groups

    def _prefill(self, groups: list[Sequence[Sample]], version: int, routed: Routed | None) -> None:
        first, rows = len(self.rows), []
        for group in groups:
            rows.append(range(len(self.rows), len(self.rows) + len(group)))
            self.rows += group
        longest = max(len(row.request.prompt_ids) + row.request.max_tokens for row in self.rows)
        # A record of experts is taken by hooks, which a graph does not call.
        if self._cache.reserve(len(self.rows), longest) and self._lm.device.type == "cuda" and not routed:
            self._renew_graphs()
        batch, prompts = _prompts_together([group[0].request.prompt_ids for group in groups])
        logits = self._lm.logits(self._lm.predictors(batch, self._cache.prefill(batch.spans, prompts, rows)))
        if routed:
            experts = routed()
            for group, prompt in zip(groups, prompts, strict=True):
                note_prompt_experts(group, experts[[*prompt.prefix, *prompt.tokens]])
        extend(self.rows[first:], logits[[index for index, own in enumerate(rows) for _ in own]], version)

    def _decode(self, version: int, routed: Routed | None) -> None:
        places = [len(row.request.prompt_ids) + len(row.token_ids) - 1 for row in self.rows]
        inputs = torch.tensor([[row.token_ids[-1] for row in self.rows], places], device=self._lm.device)
        step = self._graphs if self._graphs and not self._graphs.refused else self._forward
        hidden = step(inputs, max(places) + 1)
        if routed:
            note_experts(self.rows, routed())
        extend(self.rows, self._lm.logits(hidden), version)

    def _renew_graphs(self) -> None:
        if not (self._graphs and self._graphs.refused):
            self._graphs = StepGraphs(self._forward, self._cache.rows, self._cache.tokens)

    def _retire(self) -> None:
        """Fill the places of finished rows with the last running ones."""
        running = sum(not row.finished for row in self.rows)
        holes = [index for index in range(running) if self.rows[index].finished]
        movers = [index for index in range(running, len(self.rows)) if not self.rows[index].finished]
        if holes:
            self._cache.move(movers, holes)
        for hole, mover in zip(holes, movers, strict=True):
            self.rows[hole] = self.rows[mover]
        del self.rows[running:]


def _forward(lm: CausalLM, cache: KVCache, inputs: Tensor, longest: int) -> Tensor:
    """No method, as graphs that held their decoder would keep its cache alive once it has been dropped."""
    ids, positions = inputs
    attention = cache.decode(positions, longest)
    return lm.hidden(ids[:, None], position_ids=positions[:, None], forge_attention=attention)[:, 0]


def _prompts_together(prompts: list[tuple[int, ...]]) -> tuple[MicroBatch, list[Span]]:
    """What all of them start with, such as a system prompt, is computed once. Returns each one's span too."""
    columns = zip(*(prompt[:-1] for prompt in prompts), strict=False) if len(prompts) > 1 else ()
    shared = len(list(takewhile(lambda ids: len(set(ids)) == 1, columns)))
    batch = MicroBatch()
    prefix = batch.append(prompts[0][:shared], range(0))
    batch.predictors = [batch.append(prompt[shared:], prefix)[-1] for prompt in prompts]
    return batch, batch.spans[-len(prompts) :]


class GroupDecoder:
    """For models that cannot be packed: a whole group a step, through the model's own `generate` and cache."""

    def __init__(self, lm: CausalLM) -> None:
        self._lm = lm
        # The model's own settings could add a repetition penalty or the like.
        lm.model.generation_config = GenerationConfig(do_sample=False, use_cache=True)
        if self._matches_the_trainer():
            return
        name, lm.model.generation_config.use_cache = type(lm.model).__name__, False
        if not self._matches_the_trainer():
            raise InputError(f"{name} gives other log-probs in `generate` than in a forward pass")
        notice(f"{name}'s own cache changes its log-probs, so it is decoded without one")

    def _matches_the_trainer(self) -> bool:
        """RWKV's cache, for one, mixes the rows of a batch in transformers 5.27."""
        request = Request((5, 3, 8), samples=3, max_tokens=5)
        group = [Sample(request, index) for index in range(request.samples)]
        self.step(deque([group]), version=0)
        whole = torch.cat([self._lm(MicroBatch().add(request.prompt_ids, [s.token_ids]))[0] for s in group])
        return self._lm.within_rounding(whole.cpu() - torch.tensor([s.logprobs for s in group]).flatten())

    def step(self, waiting: deque[Sequence[Sample]], version: int, routed: Routed | None = None) -> None:
        group = waiting.popleft()
        request = group[0].request

        def choose(_: Tensor, logits: Tensor) -> Tensor:
            if routed:
                experts = routed()
                experts = experts.reshape(len(group), -1, *experts.shape[1:])
                if group[0].token_ids:
                    # Without a cache the pass held every token, and a view would keep them all.
                    note_experts(group, experts[:, -1].copy())
                else:
                    note_prompt_experts(group, experts[0])
            running = [index for index, sample in enumerate(group) if not sample.finished]
            if running:
                extend([group[index] for index in running], logits[running].float(), version)
            chosen = torch.tensor([sample.token_ids[-1:] for sample in group], device=logits.device)
            return torch.full_like(logits, -torch.inf).scatter_(1, chosen, 0.0)

        def done(ids: Tensor, *_: object, **__: object) -> Tensor:
            return ids.new_full((len(group),), all(sample.finished for sample in group), dtype=torch.bool)

        prompts = torch.tensor([request.prompt_ids] * len(group), device=self._lm.device)
        self._lm.model.generate(
            prompts,
            attention_mask=torch.ones_like(prompts),
            max_new_tokens=request.max_tokens,
            logits_processor=[choose],
            stopping_criteria=[done],
        )
