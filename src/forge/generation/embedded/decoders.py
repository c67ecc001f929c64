"""The embedded engine's two ways to decode. Each `step` takes what it can from the waiting groups.

On a GPU, steps are replayed from CUDA graphs: their kernels take far less time than Python needs to launch them.
"""

import gc
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import takewhile
from typing import Protocol

import torch
from torch import Tensor
from transformers import GenerationConfig

from forge.errors import InputError
from forge.generation.embedded.kv_cache import Entry, KVCache
from forge.generation.embedded.sampling import Generation, extend, note_experts, note_prompt_experts
from forge.generation.embedded.states import DecodeMixing, States
from forge.generation.engine import Request
from forge.images import identities, images_of
from forge.models.causal_lm import CausalLM
from forge.models.device import to_device
from forge.models.packing import MicroBatch, Span, before_image
from forge.moe.replay import Routed
from forge.observability import Reduce, notice, record_metric

DecodeFunction = Callable[[Tensor, int], Tensor]
"""A decoding step: from a column of integers for each row, and a length that no row exceeds, to [rows, hidden]."""

_LEAST_TOKENS = 128

# Prompts are prefilled together up to this many tokens; a longer one goes alone.
PREFILL_TOKENS = 8192
# A group is admitted if every sample can then go on for this many tokens, so that none is preempted at once.
_HEADROOM = 64


class StepGraphs:
    """CUDA graphs for a cache with rows of up to `tokens`, which must stay in place. A few sizes serve all steps."""

    def __init__(self, step: DecodeFunction, tokens: int) -> None:
        self._step, self._tokens = step, tokens
        self._pool, self._stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()
        self._captured: dict[tuple[int, int], tuple[torch.cuda.CUDAGraph, Tensor, Tensor]] = {}
        self.refused = False
        """The model waits for the device within a step, which a graph cannot do."""

    def __call__(self, inputs: Tensor, longest: int) -> Tensor:
        """Replay a step. The result is valid until the next call."""
        count = inputs.shape[1]
        size = rounded_up(count), min(rounded_up(max(longest, _LEAST_TOKENS)), self._tokens)
        inputs = torch.nn.functional.pad(inputs, (0, size[0] - count))
        if size not in self._captured:
            hidden = self._step(inputs, size[1])  # It also loads the kernels, which a capture cannot.
            self._capture(size, inputs)
            return hidden[:count]
        graph, held, hidden = self._captured[size]
        held.copy_(inputs)
        graph.replay()
        return hidden[:count]

    def _capture(self, size: tuple[int, int], inputs: Tensor) -> None:
        graph = torch.cuda.CUDAGraph()
        try:
            with self._capturing(graph):
                hidden = self._step(inputs, size[1])
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            notice(f"the embedded engine decodes this model slowly, without CUDA graphs: {str(error).splitlines()[0]}")
            self.refused = True
        else:
            self._captured[size] = graph, inputs, hidden

    @contextmanager
    def _capturing(self, graph: torch.cuda.CUDAGraph) -> Iterator[None]:
        """torch raises before it would wait for the device, and so the capture can still end cleanly."""
        torch.cuda.synchronize()
        torch.cuda.empty_cache()  # A capture cannot take what is cached for other pools, nor free it.
        with torch.cuda.stream(self._stream), warnings.catch_warnings(action="ignore"):
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            torch.cuda.set_sync_debug_mode("error")
            gc.disable()  # Freeing another graph would spoil this one.
            try:
                yield
            finally:
                gc.enable()
                torch.cuda.set_sync_debug_mode("default")
                graph.capture_end()


def rounded_up(count: int) -> int:
    """A count rounded up to the next of 1, 2, 3, 4, 6, 8, 12, 16, 24 and so on."""
    unit = 1 << max(count.bit_length() - 2, 0)
    return -(-count // unit) * unit


class Decoder(Protocol):
    def step(self, waiting: deque[Sequence[Generation]], version: int, routed: Routed | None = None) -> None: ...


def decoder_for(lm: CausalLM, max_rows: int, max_cached_tokens: int | None) -> Decoder:
    if lm.packs and lm.mixers.any_alone:
        try:
            matches = _matches_the_trainer(BatchingDecoder(lm, max_rows), lm)
        except (TypeError, AttributeError, LookupError, ValueError):  # A model may need a class of cache of its own.
            matches = False
        if not matches:
            notice(f"{type(lm.model).__name__} needs its own `generate`, so it is decoded one group at a time")
            lm.set_packing(False)
    return BatchingDecoder(lm, max_rows, max_cached_tokens) if lm.packs else GroupDecoder(lm)


def _matches_the_trainer(decoder: Decoder, lm: CausalLM) -> bool:
    """RWKV's cache, for one, mixes the rows of a batch in transformers 5.27."""
    request = Request((5, 3, 8), samples=3, max_tokens=5)
    group = [Generation(request, index) for index in range(request.samples)]
    waiting = deque[Sequence[Generation]]([group])
    while not group[0].finished:
        decoder.step(waiting, version=0)
    whole = torch.cat([lm(MicroBatch().add(request.prompt_ids, [s.token_ids]))[0] for s in group])
    return lm.within_rounding(whole.cpu() - torch.tensor([s.logprobs for s in group]).flatten())


class BatchingDecoder:
    """Continuous batching: groups join between steps with one prefill each, and finished samples leave.

    When the cache is full the latest step's newest samples are preempted. They wait, and are prefilled again.
    """

    def __init__(self, lm: CausalLM, max_rows: int, max_cached_tokens: int | None = None) -> None:
        self._lm = lm
        self._max_rows = max_rows
        self.cache = KVCache(lm.device, max_cached_tokens)
        self._states = States(self.cache)
        self._forward = partial(_forward, lm, self.cache, self._states)
        self._graphs: StepGraphs | None = None
        self._graphed_moves = -1
        self._running: dict[Generation, Entry] = {}  # The oldest first.

    def step(self, waiting: deque[Sequence[Generation]], version: int, routed: Routed | None = None) -> None:
        if groups := self._admit(waiting):
            self._prefill(groups, version, routed)
        else:
            self._preempt(waiting)
            self._decode(version, routed)
        for sample in [sample for sample in self._running if sample.finished]:
            self._release(sample)

    def _release(self, sample: Generation) -> None:
        self.cache.release(entry := self._running.pop(sample))
        self._states.release(entry)

    def _admit(self, waiting: deque[Sequence[Generation]]) -> list[Sequence[Generation]]:
        groups: list[Sequence[Generation]] = []
        rows, tokens = len(self._running), 0
        room = self.cache.room - _headroom(self._running) if waiting else 0
        while waiting:
            group, length = waiting[0], len(waiting[0][0].context)
            room -= length + _headroom(group)
            full = rows + len(group) > self._max_rows or room < 0
            if (rows and full) or (tokens and tokens + length > PREFILL_TOKENS):
                break
            groups.append(waiting.popleft())
            rows, tokens = rows + len(group), tokens + length
        return groups

    def _preempt(self, waiting: deque[Sequence[Generation]]) -> None:
        while len(self._running) > max(1, self.cache.room):
            self._release(sample := max(reversed(self._running), key=lambda one: one.request.step))
            waiting.appendleft([sample])
            record_metric("policy/generate/count_preemptions", 1, Reduce.SUM)

    def _prefill(self, groups: list[Sequence[Generation]], version: int, routed: Routed | None) -> None:
        samples = [sample for group in groups for sample in group]
        owners = [index for index, group in enumerate(groups) for _ in group]
        longest = max(len(sample.request.prompt_ids) + sample.request.max_tokens for sample in samples)
        batch, prompts = _prompts_together([group[0].context for group in groups])
        own_prompts = [prompts[index] for index in owners]
        attention, entries = self.cache.prefill(batch.spans, own_prompts, longest)
        mixing = self._states.prefill(batch.spans, own_prompts, entries)
        self._running.update(zip(samples, entries, strict=True))
        logits = self._lm.logits(self._lm.predictors(batch, attention, mixing))
        if vision := self._lm.vision:
            for sample in samples:
                sample.shift = vision.shift_after([one.image for one in images_of(sample.request.prompt_ids)])
        if routed:
            experts = routed()
            for group, prompt in zip(groups, prompts, strict=True):
                if group[0].token_ids:  # Its earlier tokens keep the experts with which they were scored.
                    note_experts(group, experts[[prompt.tokens[-1]]])
                else:
                    note_prompt_experts(group, experts[prompt.places])
        extend(samples, logits[owners], version)

    def _decode(self, version: int, routed: Routed | None) -> None:
        samples, entries = list(self._running), list(self._running.values())
        places = [len(entry.slots) for entry in entries]
        self.cache.extend(entries)
        ids, rows = [sample.token_ids[-1] for sample in samples], [entry.row for entry in entries]
        slots, shifts = [entry.slots[-1] for entry in entries], [sample.shift for sample in samples]
        inputs = to_device([ids, rows, places, slots, shifts], torch.long, self._lm.device)
        # A graph calls no hooks, which record experts, and cannot follow a cache of transformers'.
        is_static = self._lm.device.type == "cuda" and not routed and not self._lm.mixers.any_alone
        step = self._graphed() if is_static else self._forward
        hidden = step(inputs, 1 if self.cache.reads_in_place else max(places) + 1)
        if routed:
            note_experts(samples, routed())
        extend(samples, self._lm.logits(hidden), version)

    def _graphed(self) -> DecodeFunction:
        if self._graphs and self._graphs.refused:
            return self._forward
        if not self._graphs or self._graphed_moves != self.cache.moves:
            self._graphs, self._graphed_moves = StepGraphs(self._forward, self.cache.table.shape[1]), self.cache.moves
        return self._graphs


def _headroom(samples: Iterable[Generation]) -> int:
    return sum(min(_HEADROOM, sample.request.max_tokens - len(sample.token_ids)) for sample in samples)


def _forward(lm: CausalLM, cache: KVCache, states: States, inputs: Tensor, longest: int) -> Tensor:
    """No method, as graphs that held their decoder would keep its cache alive once it has been dropped."""
    ids, rows, positions, slots, shifts = inputs
    attention, mixing = cache.decode(rows, positions, slots, longest), DecodeMixing(states, rows, positions)
    return lm.hidden(ids[:, None], mixing, position_ids=(positions + shifts)[:, None], forge_attention=attention)[:, 0]


def _prompts_together(prompts: list[tuple[int, ...]]) -> tuple[MicroBatch, list[Span]]:
    """What all of them start with, such as a system prompt, is computed once. Returns each one's span too."""
    columns = (
        zip(*(identities(one, images_of(one))[:-1].tolist() for one in prompts), strict=False)
        if len(prompts) > 1
        else ()
    )
    shared = before_image(len(list(takewhile(lambda ids: len(set(ids)) == 1, columns))), images_of(prompts[0]))
    batch = MicroBatch()
    prefix = batch.append(prompts[0][:shared], images=images_of(prompts[0])).places
    batch.predictors = [batch.append(prompt[shared:], prefix, images_of(prompt)).tokens[-1] for prompt in prompts]
    return batch, batch.spans[-len(prompts) :]


class GroupDecoder:
    """Decodes a model that cannot be packed: a whole group a step, through the model's own `generate` and cache."""

    def __init__(self, lm: CausalLM) -> None:
        self._lm = lm
        # The model's own settings could add a repetition penalty or the like.
        lm.model.generation_config = GenerationConfig(do_sample=False, use_cache=True)
        if _matches_the_trainer(self, lm):
            return
        name, lm.model.generation_config.use_cache = type(lm.model).__name__, False
        if not _matches_the_trainer(self, lm):
            raise InputError(f"{name} gives other log-probs in `generate` than in a forward pass")
        notice(f"{name}'s own cache changes its log-probs, so it is decoded without one")

    def step(self, waiting: deque[Sequence[Generation]], version: int, routed: Routed | None = None) -> None:
        group = waiting.popleft()
        request = group[0].request
        if images_of(request.prompt_ids):
            raise InputError(f"{type(self._lm.model).__name__} needs its own `generate`, which is shown no images")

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
