"""What the controller and the environment role say to each other about one episode."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from forge.config.schema import Config
from forge.data.rows import Row
from forge.rl.types import Completion, Episode
from forge.workers import WorkerPool


@dataclass(frozen=True)
class Task:
    """One episode to play."""

    row: Row
    prompt_tokens: int
    """The length of the row's prompt after the chat template."""
    max_tokens: int
    """The longest sequence that the policy takes."""
    seed: int
    """The group's."""
    index: int
    first: Completion | None = None
    """Its first turn, where the group has sampled those together."""

    @property
    def values(self) -> dict[str, Any]:
        """What the user's code may name."""
        return self.row.columns | {"prompt": self.row.prompt, "target": self.row.target}


@dataclass(frozen=True)
class Ask:
    """An episode's call of the policy."""

    number: int
    prompt_ids: tuple[int, ...]
    n: int
    max_tokens: int
    stop: tuple[str, ...]
    seed: int


@dataclass(frozen=True)
class Outcome:
    episode: Episode
    fault: str | None = None
    """Why it has failed, if it has."""


Generate = Callable[[Sequence[int], int, int, Sequence[str]], Awaitable[list[Completion]]]
"""It is given the prompt's ids, `n`, `max_tokens` and the stop strings."""


class Player(Protocol):
    pool: WorkerPool
    may_observe: bool
    """Whether an episode's first prompt may be other than the row's."""

    async def start(self) -> None: ...

    async def play(self, task: Task, generate: Generate, tries: int) -> Outcome:
        """Raises `WorkerLost` if the episode is to be played again, after `tries` that ended so."""

    async def close(self) -> None: ...


def episodes_in_flight(config: Config) -> int:
    """How many training episodes one replica of the role may play at once."""
    episodes = config.prompts_per_step * config.group_size * min(config.max_policy_age + 1, config.steps)
    return min(episodes, config.environment.max_episodes or episodes) // config.services.environment.num_replicas
