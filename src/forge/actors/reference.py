from forge.config.model import ModelSpec
from forge.config.schema import Config
from forge.controller import ForgeActor, endpoint
from forge.rl.types import Group


class ReferenceActor(ForgeActor):
    """Adds the starting model's log-probs to groups."""

    def __init__(self, config: Config, spec: ModelSpec) -> None:
        self._config = config
        self._spec = spec

    def setup(self) -> None:
        from forge.training.reference import Reference
        from forge.training.world import World

        self._reference = Reference(self._config, self._spec, World.join())

    @endpoint
    async def score(self, group: Group) -> Group:
        return self._score([group])[0]

    @endpoint
    async def score_together(self, groups: list[Group]) -> list[Group]:
        return self._score(groups)

    @endpoint
    async def limit_microbatches(self, tokens: int) -> None:
        self._reference.passes.limit(tokens)

    def _score(self, groups: list[Group]) -> list[Group]:
        with groups[0].prompt.metric_scope():
            return self._reference.score(groups)
