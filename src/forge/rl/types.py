"""What travels between the roles.

A `Batch` has a `Group` for each `Slot` of a step. A group has the `Episode`s of one `Prompt`, and an episode the
`Sample`s that it is trained as. A `Rollout` makes a group's episodes, from the `Completion`s of a `Sampler`.
"""

import struct
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import numpy as np
from numpy.typing import ArrayLike

from forge.data.rows import Row
from forge.environments import Reply
from forge.images import PlacedImage, images_of, with_images
from forge.observability.metrics import Records, metric_scope

_UNREAD = Reply("", "")


@dataclass(frozen=True, eq=False)
class Sample:
    """One sequence to train on. The tokens that carry loss are its *targets*: never its first, and always its last."""

    token_ids: np.ndarray
    """The whole sequence, with its prompt."""
    loss_mask: np.ndarray
    values: Mapping[str, np.ndarray] = field(default_factory=dict)
    """Numbers for each target, by name. A sampler gives `logprobs` and `policy_versions`."""
    routing: tuple[np.ndarray, ...] = ()
    """With router replay, the [tokens, layers, top_k] experts of all but the last token. Samples share the parts."""
    images: tuple[PlacedImage, ...] = ()
    """In order. An image token at any other place is an ordinary token."""

    def __post_init__(self) -> None:
        ids, mask = np.asarray(self.token_ids, np.int32), np.asarray(self.loss_mask, bool)
        if ids.ndim != 1 or ids.shape != mask.shape or len(ids) < 2 or mask[0] or not mask[-1]:
            raise ValueError("a sample's loss_mask needs an entry for each token: the first false, and the last true")
        values = {name: np.asarray(value) for name, value in self.values.items()}
        vars(self).update(token_ids=ids, loss_mask=mask, values=values, images=tuple(self.images))
        if any(one.stop >= len(ids) or mask[one.start : one.stop].any() for one in self.images):
            raise ValueError("a sample's images must lie among its tokens that carry no loss")
        for name, value in values.items():
            if value.dtype.kind not in "biuf" or value.shape[:1] != (self.targets,):
                raise ValueError(f"{name} must be numbers, for each of the {self.targets} tokens that carry loss")

    @classmethod
    def of(cls, prompt_ids: Sequence[int], response_ids: Sequence[int], **values: Any) -> "Sample":
        """A sample whose targets are the response."""
        mask = np.frombuffer(bytes(len(prompt_ids)) + b"\1" * len(response_ids), bool)
        return cls(_array("i", prompt_ids, response_ids), mask, values, images=images_of(prompt_ids))

    def __len__(self) -> int:
        return len(self.token_ids)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Sample) or self.values.keys() != other.values.keys() or self.images != other.images:
            return False
        ours, theirs = (
            [one.token_ids, one.loss_mask, *map(one.values.get, self.values), *one.routing] for one in (self, other)
        )
        return len(ours) == len(theirs) and all(map(np.array_equal, ours, theirs))  # type: ignore[arg-type]

    def __reduce__(self) -> tuple[Any, ...]:
        """As bytes, which pickle several times as fast as arrays."""
        values = [(name, _bytes(value), value.dtype.str, value.shape) for name, value in self.values.items()]
        return _unpickled_sample, (_bytes(self.token_ids), _bytes(self.loss_mask), values, self.routing, self.images)

    @property
    def targets(self) -> int:
        """The number of tokens that carry loss."""
        return int(np.count_nonzero(self.loss_mask))

    @property
    def target_ids(self) -> np.ndarray:
        return self.token_ids[self.loss_mask]

    @property
    def prompt_length(self) -> int:
        """The number of tokens before the first target."""
        return int(self.loss_mask.argmax())

    def with_values(self, **values: Any) -> "Sample":
        return replace(self, values={**self.values, **values})


def _array(code: str, *parts: Sequence[float]) -> np.ndarray:
    """From lists this is several times as fast as NumPy."""
    return np.frombuffer(b"".join(struct.Struct(f"{len(part)}{code}").pack(*part) for part in parts), code)


def _bytes(array: np.ndarray) -> bytes:
    """Those that it was made from, if it was, so that passing a sample on copies nothing."""
    return array.base if isinstance(array.base, bytes) and len(array.base) == array.nbytes else array.tobytes()


def _unpickled_sample(
    ids: bytes, mask: bytes, values: list[Any], routing: tuple[np.ndarray, ...], images: tuple[PlacedImage, ...]
) -> Sample:
    arrays = {name: np.ndarray(shape, dtype, data) for name, data, dtype, shape in values}
    vars(sample := object.__new__(Sample)).update(
        token_ids=np.frombuffer(ids, np.int32),
        loss_mask=np.frombuffer(mask, bool),
        values=arrays,
        routing=routing,
        images=images,
    )
    return sample


def compact_experts(experts: np.ndarray) -> np.ndarray:
    """A part of `Sample.routing`, in the smallest type that holds it."""
    return experts.astype(np.uint8 if experts.max(initial=0) < 1 << 8 else np.uint16)


@dataclass(frozen=True)
class Completion:
    """One answer of the policy."""

    sample: Sample
    """The prompt, and the sampled tokens as targets. The stop token is one of them."""
    truncated: bool
    """It reached the length limit before a stop token or a stop string."""
    reply: Reply = _UNREAD
    """Its text, which is for rewards and people, and is never encoded again."""

    @classmethod
    def of(
        cls,
        prompt_ids: Sequence[int],
        token_ids: Sequence[int],
        logprobs: Sequence[float],
        versions: Sequence[int],
        truncated: bool = False,
    ) -> "Completion":
        """`logprobs` are under the distribution that each token was drawn from, by those `versions` of the weights."""
        values = {"logprobs": _array("f", logprobs), "policy_versions": _array("i", versions)}
        return cls(Sample.of(prompt_ids, token_ids, **values), truncated)

    @property
    def text(self) -> str:
        return self.reply.text

    @property
    def prompt_ids(self) -> tuple[int, ...]:
        return with_images(self.sample.token_ids[: self.sample.prompt_length].tolist(), self.sample.images)

    @property
    def token_ids(self) -> tuple[int, ...]:
        """The sampled ids."""
        return tuple(self.sample.target_ids.tolist())

    def with_routing(self, prompt: np.ndarray, rest: np.ndarray) -> "Completion":
        return replace(self, sample=replace(self.sample, routing=(prompt, rest)))


@dataclass(frozen=True)
class Episode:
    """One attempt at a task."""

    samples: tuple[Sample, ...]
    """There are none if an agent or an environment failed before the policy was called."""
    truncated: bool = False
    response: str = ""
    """The whole text of the last turn."""
    answer: str | None = None
    """The response without its reasoning, or None where that is all of it."""
    reasoning: str = ""
    messages: list[dict[str, Any]] | None = None
    """Where there are several turns, those after the prompt, for rewards and people."""
    environment_reward: float | None = None
    """The reward that the environment or the rollout gave."""
    environment_failed: bool = False
    """The environment raised or was killed, so the rewards that depend on it have failed."""
    reward: float | None = None
    """The rewards' weighted sum. None when no reward applies, or one with `on_failure: skip` failed."""
    rewards: dict[str, float | None] = field(default_factory=dict)
    """Each reward's own value, before its weight."""
    reward_failed: bool = False
    """A reward or the environment failed, so `reward` holds a stand-in."""
    advantage: float = 0.0
    """For every target. A sample's value `advantages`, if it has one, takes its place."""

    @classmethod
    def of(
        cls,
        completions: Sequence[Completion],
        reward: float | None = None,
        messages: list[dict[str, Any]] | None = None,
    ) -> "Episode":
        """Train each completion once, after exactly what the policy saw. The last one is the response.

        A completion whose prompt goes on from an earlier one continues its sample. Any other starts a new sample.
        """
        samples: list[Sample] = []
        for sample in {id(one): one.sample for one in completions}.values():
            earlier = next((one for one in reversed(samples) if _continues(sample, one)), None)
            samples = [*(one for one in samples if one is not earlier), _joined(earlier, sample) if earlier else sample]
        truncated, reply = (completions[-1].truncated, completions[-1].reply) if completions else (False, _UNREAD)
        answer, own = None if reply.answer == reply.text else reply.answer, None if reward is None else float(reward)
        return cls(tuple(samples), truncated, reply.text, answer, reply.reasoning, messages, own)

    def changed(self, **fields: Any) -> "Episode":
        """As `dataclasses.replace`, in a fifth of the time."""
        if not fields.keys() <= vars(self).keys():
            raise TypeError(f"an episode has no {', '.join(fields.keys() - vars(self).keys())}")
        vars(copy := object.__new__(Episode)).update(vars(self), **fields)
        return copy

    @property
    def targets(self) -> int:
        """The number of tokens that carry loss, in all of its samples."""
        return sum(sample.targets for sample in self.samples)

    @property
    def has_advantage(self) -> bool:
        """Whether any target's advantage is not 0."""
        own = (one.values["advantages"].any() if "advantages" in one.values else self.advantage for one in self.samples)
        return any(own)


def _continues(sample: Sample, earlier: Sample) -> bool:
    fits = len(earlier) <= sample.prompt_length and sample.values.keys() == earlier.values.keys()
    fits &= earlier.images == tuple(one for one in sample.images if one.start < len(earlier))
    return fits and np.array_equal(sample.token_ids[: len(earlier)], earlier.token_ids)


def _joined(earlier: Sample, later: Sample) -> Sample:
    mask = np.concatenate([earlier.loss_mask, later.loss_mask[len(earlier) :]])
    values = {name: np.concatenate([value, later.values[name]]) for name, value in earlier.values.items()}
    # Sampled tokens keep the experts with which they were scored. The rest were first read in the later call.
    routing = later.routing and (*earlier.routing, np.concatenate(later.routing)[len(earlier) - 1 :].copy())
    return Sample(later.token_ids, mask, values, routing, later.images)


ModelInput = Sequence[int] | str | list[dict[str, Any]]
"""Token ids; or text or chat messages, which go through the chat template as the row's prompt does."""


class Sampler(Protocol):
    """A rollout's way to the policy. It stays on one replica, for its prefix cache, and outlasts that one's death."""

    prompt_ids: tuple[int, ...]
    """The row's prompt, after the chat template. Ids that continue a prompt of this sampler's get its images."""
    group_size: int
    """The number of episodes to make. In evaluation it is `eval.samples`, and a group of 1 is greedy."""
    max_tokens: int
    """The longest sequence that the policy takes, prompt and completion together."""
    seed: int
    """The seed of the group's first call."""

    async def __call__(self, prompt: ModelInput, *, n: int = 1, **overrides: Any) -> list[Completion]:
        """Sample with a fresh seed. The `overrides` are `max_tokens`, `stop` and `seed`."""

    async def extend(self, completion: Completion, messages: list[dict[str, Any]]) -> tuple[int, ...]:
        """The prompt for the next turn: the completion's own ids, the end of its turn, and then `messages`."""

    async def encode(self, text: str) -> tuple[int, ...]:
        """The ids of a text as it is, with no template and no special tokens added."""


Rollout = Callable[[Row, Sampler], Awaitable[list[Episode]]]
"""Makes the episodes of one group, in training and in evaluation."""


@dataclass(frozen=True, order=True)
class Slot:
    """A place in a step's batch. Step 1 trains version 0 of the weights, and makes version 1."""

    step: int
    index: int


@dataclass(frozen=True)
class Prompt:
    slot: Slot
    row: Row
    token_ids: tuple[int, ...]
    held_out: bool = False
    """It is for evaluation, and is never trained."""
    metrics: Records = field(default_factory=Records, compare=False, repr=False)
    """The metrics of the work on it so far. They travel with it, so they count once, whichever process dies."""
    attempt: int = 0
    """How many groups dynamic sampling has discarded in its slot."""
    eval_set: str = ""
    """The name of its held-out set. That of `eval.path` is empty."""
    source: str = ""
    """The name of its data among the config's `data_sources`."""

    def metric_scope(self) -> AbstractContextManager[None]:
        """Puts the metrics of work on this prompt in `metrics`, with evaluation's kept apart."""
        return metric_scope(self.metrics, eval_prefix(self.eval_set) if self.held_out else "")


def eval_prefix(name: str) -> str:
    """How the metrics of a held-out set start."""
    return f"eval/{name}/" if name else "eval/"


@dataclass(frozen=True)
class Group:
    prompt: Prompt
    episodes: tuple[Episode, ...]

    @property
    def samples(self) -> list[Sample]:
        return [sample for episode in self.episodes for sample in episode.samples]

    def staleness(self) -> np.ndarray:
        """How many versions each sampled token lags the one that its step trains."""
        versions = [one.values["policy_versions"] for one in self.samples if "policy_versions" in one.values]
        return self.prompt.slot.step - 1 - np.concatenate(versions) if versions else np.zeros(0, int)

    def with_each(self, name: str, values: Iterable[Any]) -> "Group":
        """A copy in which each episode has its value in the field `name`."""
        pairs = zip(self.episodes, values, strict=True)
        return Group(self.prompt, tuple(episode.changed(**{name: value}) for episode, value in pairs))

    def with_values(self, name: str, values: Iterable[ArrayLike]) -> "Group":
        """A copy in which each of `samples` has its numbers, one for each target, under `name`."""
        samples = iter([one.with_values(**{name: own}) for one, own in zip(self.samples, values, strict=True)])
        return self.with_each("samples", [tuple(next(samples) for _ in one.samples) for one in self.episodes])


@dataclass(frozen=True)
class Batch:
    step: int
    groups: tuple[Group, ...]
    """In the order of their slots."""


@dataclass(frozen=True)
class Totals:
    """The counts of a whole optimizer step, on all ranks, with the episodes that no rank has to compute."""

    groups: int
    episodes: int
    tokens: int
    """The number of tokens that carry loss."""


@dataclass(frozen=True)
class RankBatch:
    """What one rank of the trainer computes of one optimizer step. Its groups may be parts of the batch's."""

    step: int
    groups: tuple[Group, ...]
    totals: Totals
    """Those of a part that comes ahead of its batch are the part's own."""
    parts_before: int = 0
    """The number of parts that came ahead, whose gradient this adds to. With 0 it starts from no gradient."""
