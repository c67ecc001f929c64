from forge.config import snapshot
from forge.config.model import ModelSpec, read_model_config
from forge.config.schema import given
from forge.config.sft import SftConfig
from forge.controller import ForgeActor, endpoint
from forge.data.rows import eval_source
from forge.data.sources import data_files
from forge.data.tokenizer import hide_torch_from_transformers, load_tokenizer
from forge.observability import Reduce, record_metric
from forge.rl.averaging import count_targets
from forge.rl.demonstrations import as_groups
from forge.rl.types import Batch, Group


class SftDatasetActor(ForgeActor):
    """Gives each step its batch, which depends only on the seed and the step."""

    def __init__(self, config: SftConfig, spec: ModelSpec) -> None:
        self._config = config
        self._spec = spec

    def setup(self) -> None:
        from forge.data.examples import load_rows  # The controller imports this module, and does without pyarrow.
        from forge.data.prepared import is_prepared

        config, count = self._config, given(self._config.eval.max_prompts, None)
        hide_torch_from_transformers()
        tokenizer = load_tokenizer(self._spec.tokenizer_folder, config.chat_template)
        settings = (config, tokenizer, read_model_config(self._spec.folder).get("vocab_size"))
        # The smaller goes first, so that a mistake in it shows at once.
        if source := eval_source(config):
            rows = load_rows(source, *settings, count)
            self._held_out = [example for index in range(len(rows))[:count] for example in rows[index]]
        self._train = load_rows(config.dataset, *settings)
        self._maps_users_file = is_prepared(config.dataset.path)
        snapshot.current().data.require_same(config.dataset.path, data_files(config.dataset))

    @endpoint
    async def batch(self, step: int) -> Batch:
        from forge.data.examples import rows_of_step

        if self._maps_users_file:
            snapshot.current().data.require_unchanged(self._config.dataset.path, is_open=True)
        rows = rows_of_step(step, len(self._train), self._config)
        examples = [example for index in rows for example in self._train[index]]
        groups = as_groups(examples, step)
        with groups[0].prompt.metric_scope():
            epoch = (step * len(rows) - 1) // len(self._train)
            record_metric("dataset/sample/count_samples_generated", len(examples), Reduce.SUM)
            record_metric("dataset/sample/avg_sample_len", sum(map(len, examples)) / len(examples))
            record_metric("dataset/sample/count_target_tokens", count_targets(groups), Reduce.SUM)
            record_metric("dataset/sample/current_epoch", epoch, Reduce.MAX)
        return Batch(step, groups)

    @endpoint
    async def held_out(self, step: int) -> tuple[Group, ...]:
        return as_groups(self._held_out, step)
