from typing import Any

from forge.config.model import ModelSpec
from forge.config.schema import TrainingConfig
from forge.controller import ForgeActor, endpoint
from forge.data.tokenizer import hide_torch_from_transformers
from forge.rl.datasets import Dataset
from forge.rl.types import Batch, Prompt, Slot


class DatasetActor(ForgeActor):
    """Gives each slot its prompt, or each step its batch, as its kind of `Dataset` does."""

    def __init__(self, config: TrainingConfig, spec: ModelSpec, kind: type[Dataset]) -> None:
        self._config, self._spec, self._kind = config, spec, kind

    def setup(self) -> None:
        has_tools = (online := self._config.online) and online.environment.in_use
        if not has_tools and self._spec.vision == "unused":  # Tools and processors may need torch.
            hide_torch_from_transformers()
        self._data: Any = self._kind(self._config, self._spec)
        self._data.load()

    @endpoint
    async def prompt(self, slot: Slot, attempt: int = 0) -> Prompt:
        return self._data.prompt(slot, attempt)

    @endpoint
    async def prompts(self, step: int) -> list[Prompt]:
        """The first prompt of each of a step's slots."""
        return [self._data.prompt(Slot(step, index)) for index in range(self._config.batch_shape().groups)]

    @endpoint
    async def batch(self, step: int) -> Batch:
        return self._data.batch(step)

    @endpoint
    async def held_out(self, step: int, name: str) -> Any:
        return self._data.held_out(step, name)
