"""Any `transformers` causal LM, run on packed tokens, with logits only where they are needed."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from forge.config.model import ModelSpec, has_vision_tower
from forge.errors import InputError
from forge.models import attention
from forge.models.attention import Attention, PackedAttention
from forge.models.context_parallel import SplitMixing, TokenSplit
from forge.models.device import ComputeCopies, to_device, use_onednn
from forge.models.mixers import PROBE, Mixers, Mixing, PackedMixing, attending
from forge.models.packing import MicroBatch
from forge.models.towers import language_model_in
from forge.models.truncation import UNTRUNCATED, Truncation
from forge.models.vision import Vision
from forge.observability import notice

# How many logits exist at once. Each takes about 16 bytes while its chunk is differentiated.
CHUNK_LOGITS = {"cpu": 1 << 24, "cuda": 1 << 27}


@dataclass(frozen=True)
class LogitTransform:
    """What a model does to the output of its head: Granite and Cohere scale it, Gemma caps it."""

    scale: float = 1.0
    cap: float | None = None

    def __call__(self, logits: Tensor) -> Tensor:
        logits = logits if self.scale == 1 else logits * self.scale
        return logits if self.cap is None else self.cap * torch.tanh(logits / self.cap)


class CausalLM(nn.Module):
    """Call `calibrate` once the weights are in place. The wrapped model keeps its own parameter names."""

    def __init__(self, model: Any, device: torch.device | None = None, spec: ModelSpec | None = None) -> None:
        """`device` is where it computes, if that is not where the weights are kept. Images need the `spec`."""
        super().__init__()
        self.model = model
        self._device = device
        if self.device.type == "cpu":
            use_onednn(model)
        self.context_group: dist.ProcessGroup | None = None
        """The ranks that split each micro-batch's tokens. They all give `forward` the same one."""
        self.packs = False
        """Whether a forward pass may hold more than one sequence."""
        self.mixers = Mixers(self._language_model)
        sees = spec and spec.vision != "unused" and has_vision_tower(spec.folder) and self._language_model is not model
        self.vision = Vision(model, spec, self.device) if spec and sees else None
        self._own_attention = self._language_model.config._attn_implementation
        self.sequences_a_pass = 1
        """Where it does not pack: a micro-batch is filled up to so many, for all ranks to have equal collectives."""
        self.compute_copies: ComputeCopies | None = None
        self.recomputed_blocks = 0
        """How many blocks the backward pass of the next micro-batch computes again."""
        self.transform = LogitTransform()
        self.scores_by_kernel = False
        """Whether Forge's Triton kernel turns logits into log-probs. It takes no soft cap."""

    @property
    def device(self) -> torch.device:
        return self._device or self.model.get_input_embeddings().weight.device

    @property
    def context_size(self) -> int:
        return self.context_group.size() if self.context_group else 1

    def forward(
        self,
        microbatch: MicroBatch,
        temperature: float = 1.0,
        entropy_gradient: bool = False,
        truncation: Truncation = UNTRUNCATED,
    ) -> tuple[Tensor, Tensor]:
        """The log-prob of each target, and the entropy where it was drawn: float32 [targets] both.

        The entropy has a gradient only on request, since that takes more memory for each chunk.
        """
        score = partial(self._scores, temperature=temperature, entropy_gradient=entropy_gradient, truncation=truncation)
        targets = self._tensor(microbatch.target_ids)
        if not (split := self.split(microbatch)):
            return score(self.predictors(microbatch), targets)

        places = [place for place, index in enumerate(microbatch.predictors) if index in split.own]
        predictors = self._tensor([microbatch.predictors[place] - split.own.start for place in places])
        attend = split.attention(PackedAttention(microbatch.spans, self.device))
        mixing = SplitMixing(PackedMixing(microbatch.spans, self.device), split)
        hidden = self._packed(microbatch, split.rows, attend, mixing)[0]
        own = self._tensor(places)
        logprobs, entropy = score(hidden.index_select(0, predictors), targets[own])
        return split.joined(logprobs, own, len(targets)), split.joined(entropy, own, len(targets))

    def split(self, microbatch: MicroBatch) -> TokenSplit | None:
        return TokenSplit(len(microbatch), self.context_group) if self.context_group else None

    def _scores(self, hidden: Tensor, targets: Tensor, **settings: Any) -> tuple[Tensor, Tensor]:
        if self.scores_by_kernel and torch.is_grad_enabled() and not self.recomputed_blocks:
            # The kernel needs no memory beside the logits, so they are kept as long as all other activations are.
            return self._score_by_kernel(hidden, targets, **settings)
        score, rows = partial(self._score_by_kernel if self.scores_by_kernel else self.score, **settings), self._chunk
        # Each chunk's logits are dropped, and computed again in the backward pass.
        chunks = [
            checkpoint(score, states, ids, use_reentrant=False, preserve_rng_state=False)
            for states, ids in zip(hidden.split(rows), targets.split(rows), strict=True)
        ]
        logprobs, entropy = zip(*chunks, strict=True)
        return torch.cat(logprobs), torch.cat(entropy)

    @property
    def _chunk(self) -> int:
        """The rows of a chunk of logits."""
        return max(1, CHUNK_LOGITS[self.device.type] // self.model.get_output_embeddings().weight.shape[0])

    def predictors(
        self, microbatch: MicroBatch, attend: Attention | None = None, mixing: Mixing | None = None
    ) -> Tensor:
        """[targets, hidden]: the states from which the head predicts each target."""
        if self.packs:
            attend = attend or PackedAttention(microbatch.spans, self.device)
            mixing = mixing or PackedMixing(microbatch.spans, self.device)
            hidden = self._packed(microbatch, slice(None), attend, mixing)
        elif microbatch.images:
            raise InputError(f"{self._name} cannot be packed, and only a model that can is shown images")
        elif not any(len(span.prefix) for span in microbatch.spans):
            ids = self._tensor(microbatch.input_ids)[None]
            sequences = [ids[:, span.tokens.start : span.tokens.stop] for span in microbatch.spans]
            sequences += [ids[:, :1]] * (self.sequences_a_pass - len(sequences))
            hidden = torch.cat([self.hidden(sequence) for sequence in sequences], dim=1)
        else:
            raise ValueError("this model takes one sequence a forward pass")
        return hidden[0].index_select(0, self._tensor(microbatch.predictors))

    def _packed(self, microbatch: MicroBatch, rows: list[int] | slice, attend: Attention, mixing: Mixing) -> Tensor:
        """[1, rows, hidden], from one pass on these `rows` of the micro-batch."""
        ids, positions = to_device(
            np.array([microbatch.input_ids, microbatch.positions])[:, rows], torch.long, self.device
        )
        arguments = {"position_ids": positions[None], "forge_attention": attend}
        if microbatch.images and not self.vision:
            raise InputError(f"{self._name} has no vision tower in this run, so it cannot be shown an image")
        with self.vision.showing(microbatch, rows, arguments) if self.vision else nullcontext():
            return self.hidden(ids[None], mixing, **arguments)

    def hidden(self, input_ids: Tensor, mixing: Mixing | None = None, **arguments: Any) -> Tensor:
        """[batch, tokens, hidden]: the head's input. The model's own pass is left no tokens to project."""
        captured, self.mixers.mixing = [], mixing

        def capture(_: nn.Module, inputs: tuple[Tensor]) -> Tensor:
            captured.append(inputs[0])
            return inputs[0][:, :0]

        if "forge_attention" in arguments:
            # With no mask, transformers 5.27 waits for the device to learn whether the positions are packed.
            arguments["attention_mask"] = torch.ones_like(input_ids, dtype=torch.bool)
        with self.model.get_output_embeddings().register_forward_pre_hook(capture):
            self.model(input_ids=input_ids, use_cache=False, **arguments)
        return captured[0]

    def logits(self, hidden: Tensor) -> Tensor:
        return self.transform(self.model.get_output_embeddings()(hidden).float())

    def score(
        self, hidden: Tensor, targets: Tensor, temperature: float, entropy_gradient: bool, truncation: Truncation
    ) -> tuple[Tensor, Tensor]:
        """What `forward` returns, for one chunk of the head's inputs."""
        logits = self.logits(hidden)
        logits = logits if temperature == 1 else logits / temperature
        logprobs = truncation.apply(logits, targets).log_softmax(-1)
        if entropy_gradient:
            entropy = -(logprobs.exp() * logprobs).sum(-1)
        else:
            with torch.no_grad():
                entropy = -logprobs.exp().mul_(logprobs).sum(-1)
        return logprobs.gather(1, targets[:, None])[:, 0], entropy

    def _score_by_kernel(
        self, hidden: Tensor, targets: Tensor, temperature: float, entropy_gradient: bool, truncation: Truncation
    ) -> tuple[Tensor, Tensor]:
        from forge.models.logprob_kernel import logprobs_and_entropy

        logits, scale = self.model.get_output_embeddings()(hidden), self.transform.scale / temperature
        truncation.apply_in_place(logits, targets, scale, self._chunk)
        logprobs, entropy = logprobs_and_entropy(logits, targets, scale, overwrite=True)
        return logprobs, entropy if entropy_gradient else entropy.detach()

    def _tensor(self, values: list[int]) -> Tensor:
        return to_device(values, torch.long, self.device)

    @torch.no_grad()
    def calibrate(self, max_tokens: int) -> None:
        """Learn from the model itself what follows its head, and whether sequences up to `max_tokens` pack."""
        self.transform = self._measure_transform()
        self._require_causality()
        if reason := self._known_obstacle(max_tokens) or self._failed_trial():
            notice(f"{self._name} cannot be packed ({reason}), so it runs one sequence a forward pass")
        self.set_packing(not reason)

    def set_packing(self, packs: bool) -> None:
        """A model that has stopped packing cannot start again."""
        self.packs = packs
        self._language_model.config._attn_implementation = attention.IMPLEMENTATION if packs else self._own_attention
        self.mixers.keep(packs)

    @property
    def _language_model(self) -> Any:
        return language_model_in(self.model.base_model) or self.model

    @property
    def _name(self) -> str:
        return type(self.model).__name__

    def _measure_transform(self) -> LogitTransform:
        """Put known values where the head's output would be, and see what comes out."""
        head = self.model.get_output_embeddings()
        if not isinstance(head, nn.Linear):
            raise InputError(f"{self._name} has no linear head, so Forge cannot compute its logits in chunks")
        small, huge = 2.0**-10, 2.0**30
        given = torch.linspace(-100, 100, head.out_features, device=self.device)
        given[:2] = torch.tensor([small, huge])
        with head.register_forward_hook(lambda *_: given.clone()[None, None]):
            seen = self.model(input_ids=self._tensor([0])[None], use_cache=False).logits.flatten().float()
        scale, top = seen[0].item() / small, seen[1].item()
        transform = LogitTransform(scale, top if top < scale * huge / 2 else None)
        if seen.shape != given.shape or not torch.allclose(transform(given), seen, rtol=1e-4, atol=1e-4):
            raise InputError(f"{self._name} changes its logits after the head in a way that Forge cannot follow")
        return transform

    def _require_causality(self) -> None:
        first, second = (self.forward(MicroBatch().add([5], [[3, 8, *[end] * 6]]))[0][:2] for end in (4, 9))
        if not self.within_rounding(first - second):
            raise InputError(f"{self._name} lets a token see later ones, so it is not a causal language model")

    def _failed_trial(self) -> str | None:
        """Score a few sequences alone, with the model's own attention, and then packed."""
        vocabulary = self.model.get_output_embeddings().out_features
        ids = torch.randint(vocabulary, (2, 3, 6), generator=torch.Generator().manual_seed(0)).tolist()
        with self._attending("eager", packs=False):
            alone = [
                self.forward(MicroBatch().add(prompt, [response]))[0]
                for prompt, *responses in ids
                for response in responses
            ]
        together = MicroBatch()
        for prompt, *responses in ids:
            together.add(prompt, responses)
        try:
            with self._attending(attention.IMPLEMENTATION, packs=True):
                self.forward(PROBE)
                difference = self.forward(together)[0] - torch.cat(alone)
        except (torch.OutOfMemoryError, torch.AcceleratorError):
            raise
        except NotImplementedError as refusal:
            return str(refusal)
        except (RuntimeError, TypeError, AttributeError, LookupError, ValueError) as error:
            return f"packed tokens make it raise {error!r:.100}"
        return None if self.within_rounding(difference) else "packing changes its log-probs"

    def within_rounding(self, difference: Tensor) -> bool:
        """Whether two ways to compute the same log-probs differ by no more than this model's dtype explains."""
        exact = self.model.get_output_embeddings().weight.dtype == torch.float32
        return difference.abs().mean().item() < (1e-3 if exact else 0.2)

    @contextmanager
    def _attending(self, implementation: str, packs: bool) -> Iterator[None]:
        self.packs = packs
        try:
            with attending(self._language_model.config, implementation):
                yield
        finally:
            self.packs = False

    def _known_obstacle(self, max_tokens: int) -> str | None:
        """What a short trial could miss."""
        if not self.mixers.finds_all:
            return "it carries state from token to token outside transformers' cache"
        rope = getattr(self._language_model.config, "rope_parameters", None) or {}
        if (
            rope.get("short_factor") != rope.get("long_factor")
            and max_tokens > rope["original_max_position_embeddings"]
        ):
            return "its rotary embedding depends on the longest sequence of a pass"
        return None
