from forge.config import snapshot
from forge.config.model import ModelSpec, read_model_config
from forge.config.schema import Config
from forge.controller import ForgeActor, endpoint
from forge.data.prompts import PromptSet, prompt_encoder, read_held_out
from forge.data.sources import data_files
from forge.data.tokenizer import hide_torch_from_transformers, load_tokenizer
from forge.data.turns import describe_tools
from forge.observability import Reduce, record_metric
from forge.rl.dynamic_sampling import position_of
from forge.rl.types import Prompt, Slot


class DatasetActor(ForgeActor):
    """Gives each slot its prompt, which depends only on the seed, the slot and the try."""

    def __init__(self, config: Config, spec: ModelSpec) -> None:
        self._config = config
        self._spec = spec

    def setup(self) -> None:
        config = self._config
        if not config.environment.tools:  # The user's tools may load a model.
            hide_torch_from_transformers()
        tokenizer = load_tokenizer(self._spec.tokenizer_folder, config.chat_template)
        vocabulary = read_model_config(self._spec.folder).get("vocab_size")
        tools = describe_tools(tokenizer, config.environment, config.chat_template_kwargs)
        self._train = PromptSet(
            config.dataset,
            tokenizer,
            config.max_req_tokens,
            config.seed,
            vocabulary,
            tools,
            config.chat_template_kwargs,
        )
        encode = prompt_encoder(config, tokenizer, tools)
        self._held_out = read_held_out(config, encode, self._spec.max_tokens, vocabulary)
        snapshot.current().data.require_same(config.dataset.path, data_files(config.dataset))

    @endpoint
    async def prompt(self, slot: Slot, attempt: int = 0) -> Prompt:
        position = position_of(slot, attempt, self._config, self._train.span)
        prompt = Prompt(slot, *self._train.at(position), attempt=attempt)
        with prompt.metric_scope():
            record_metric("dataset/sample/count_samples_generated", 1, Reduce.SUM)
            record_metric("dataset/sample/avg_sample_len", len(prompt.token_ids))
            record_metric("dataset/sample/current_epoch", position // len(self._train), Reduce.MAX)
        return prompt

    @endpoint
    async def held_out(self, step: int) -> list[Prompt]:
        return [Prompt(Slot(step, index), *item, held_out=True) for index, item in enumerate(self._held_out)]
