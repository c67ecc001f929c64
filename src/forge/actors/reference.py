from forge.config.model import ModelSpec
from forge.config.schema import FrozenModel, TrainingConfig
from forge.controller import ForgeActor, endpoint
from forge.data.tokenizer import require_same_vocabulary
from forge.rl.types import Group


class ReferenceActor(ForgeActor):
    """Adds a frozen model's log-probs to groups: the starting model's, or another's."""

    def __init__(self, config: TrainingConfig, spec: ModelSpec, frozen: FrozenModel) -> None:
        self._config, self._spec, self._frozen = config, spec, frozen

    def setup(self) -> None:
        from forge.training.reference import Reference
        from forge.training.world import World

        if self._frozen.model:
            require_same_vocabulary(self._spec, self._frozen.model)
        self._reference = Reference(self._config, self._spec, World.join(), self._frozen)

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
