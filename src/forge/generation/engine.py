"""What the policy asks of an engine, and what both engines share: seeds, stop tokens and stop strings."""

import asyncio
import hashlib
import json
from collections.abc import Awaitable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from pathlib import Path
from typing import Any, Protocol, TypeVar

from forge.config import snapshot
from forge.config.model import ModelSpec, read_model_config
from forge.config.schema import Config
from forge.data.chat_format import ChatFormat
from forge.data.tokenizer import load_run_tokenizer, load_tokenizer
from forge.errors import BrokenReplica
from forge.rewards.functions import configured_rewards
from forge.rl.types import Completion
from forge.weights.manifest import Manifest

T = TypeVar("T")


@dataclass(frozen=True)
class Request:
    """One prompt, to be answered `samples` times."""

    prompt_ids: tuple[int, ...]
    """With its images, which `images_of` gives."""
    samples: int
    max_tokens: int
    seed: int = 0
    """Sample i draws from the seed `seed + i`, whatever else is in the batch."""
    temperature: float = 1.0
    """0 is greedy, and reports log-probs at temperature 1."""
    top_p: float = 1.0
    top_k: int = 0
    stop_ids: frozenset[int] = frozenset()
    """The tokens that end a completion. The one that does is its last token."""
    stop_strings: tuple[str, ...] = ()
    """The token that completes one of these in the sampled text ends the completion too, and is its last token."""
    with_routing: bool = False
    """Give the completions the experts that their tokens went to. The engine must be started for router replay."""
    step: int = 0
    """The training step that waits for it. Where there is no room for all, earlier steps' requests go first."""


class Engine(Protocol):
    def generate(self, request: Request) -> "asyncio.Future[list[Completion]]":
        """Queue a request at once, so that requests made with no `await` between them keep their order."""

    async def load_weights(self, manifest: Manifest) -> float:
        """Swap to a fetched version between decode steps, and return the seconds that decoding paused.

        An engine has no weights until the first call. Running requests go on, each token tagged with the
        version that drew it, and new ones reuse nothing that older weights computed. A version that is refused
        changes nothing, and after one that fails half-way no token is drawn. One call at a time.
        """

    async def set_paused(self, paused: bool) -> None:
        """While it is paused the engine starts no decode step. It still takes requests and weights."""

    async def close(self) -> None: ...


async def all_of(work: Iterable[Awaitable[T]]) -> list[T]:
    """Gather results, but raise only once all work has ended, so that a second try meets none of the first."""
    tasks = [asyncio.ensure_future(one) for one in work]
    await asyncio.gather(*tasks, return_exceptions=True)
    return [task.result() for task in tasks]


def require_weights(version: int | None) -> int:
    if version is None:
        raise BrokenReplica("the engine has no weights yet, or their last load failed half-way")
    return version


def require_recording(request: Request, router_replay: bool) -> None:
    if request.with_routing and not router_replay:
        raise RuntimeError("the request asks for its routing, but the engine was not started for router replay")


def derive_seed(*parts: int | str) -> int:
    """A seed far from that of any other `parts`, so that no two samples of a run share one."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=7).digest())


def stop_token_ids(model_folder: str, tokenizer_eos: int | None) -> frozenset[int]:
    """Every id that the model's config, its generation config or its tokenizer calls an end."""
    named = [tokenizer_eos, read_model_config(model_folder).get("eos_token_id")]
    if (path := Path(snapshot.model_folder(model_folder), "generation_config.json")).is_file():
        named.append(json.loads(path.read_bytes()).get("eos_token_id"))
    return frozenset(i for ids in named for i in (ids if isinstance(ids, list) else [ids]) if i is not None)


def chat_format_of(config: Config, spec: ModelSpec) -> ChatFormat:
    tokenizer = load_run_tokenizer(spec, config.chat_template)
    # The reward `thinking` must see its tags, though the tokenizer may count them as special.
    tags = [reward.options.get("tag") for reward in configured_rewards(config) if reward.fn == "thinking"]
    return ChatFormat(
        tokenizer,
        config.chat_template_kwargs,
        stop_ids=stop_token_ids(spec.folder, tokenizer.eos_token_id),
        visible=[f"<{tag}></{tag}>" for tag in tags if tag],
        parser=config.tool_parser,
    )


class StopStrings:
    def __init__(self, tokenizer: Any, strings: tuple[str, ...]) -> None:
        self._tokenizer = tokenizer
        self._strings = strings
        self.window = max(len(string.encode()) for string in strings) + 1
        """How many tokens are read. One holds a byte at least, and decoding may change how the first starts."""
        self._may_complete = cache(self._has_last_character)

    def __call__(self, token_ids: Sequence[int]) -> bool:
        """Whether the last of an episode's tokens completes one. It must be asked after every token."""
        if not self._may_complete(token_ids[-1]):  # Decoding at every token would take longer than drawing it.
            return False
        text = self._decode(token_ids[-self.window :])
        return any(string in text for string in self._strings)

    def _has_last_character(self, token: int) -> bool:
        """Whether a token has a stop string's last character, or a part of any character.

        It is decoded twice over, as a first token loses its leading space.
        """
        text = self._decode([token, token])
        return "\N{REPLACEMENT CHARACTER}" in text or any(string[-1] in text for string in self._strings)

    def _decode(self, token_ids: Sequence[int]) -> str:
        return self._tokenizer.decode(list(token_ids), clean_up_tokenization_spaces=False)


_tokenizer_in = cache(load_tokenizer)


@lru_cache(256)  # An agent may have new ones in every call.
def stop_strings_for(tokenizer_folder: str, trust_remote_code: bool, strings: tuple[str, ...]) -> StopStrings | None:
    return StopStrings(_tokenizer_in(tokenizer_folder, None, trust_remote_code), strings) if strings else None
