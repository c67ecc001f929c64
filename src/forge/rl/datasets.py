"""What an algorithm trains on: prompts to sample from, or sequences as they are. The dataset actor holds one."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

from forge.config import snapshot
from forge.config.keys import given
from forge.config.model import ModelSpec, read_model_config
from forge.config.schema import Config, DatasetConfig, OfflineConfig
from forge.data.columns import PARTS_OF_A_PROMPT
from forge.data.conversations import read_conversations
from forge.data.masking import Example
from forge.data.preferences import check_pairs, read_pairs
from forge.data.prompts import PromptSet, prompt_encoder, read_held_out
from forge.data.rows import HEAD_ROWS, Row, data_sources, eval_source, survey
from forge.data.sources import data_files
from forge.data.tokenizer import describe_tools, load_tokenizer
from forge.environments.handlers import AgentCode, EnvironmentCode
from forge.errors import InputError
from forge.observability import Reduce, record_metric
from forge.rewards.functions import JUDGE, RewardFunction, configured_rewards
from forge.rewards.judge import Judge
from forge.rl.types import Batch, Episode, Group, Prompt, Sample, Slot
from forge.rl.zero_variance import position_of

_NO_ROW = Row("", None, {}, "")
_TOKENISED_ROWS = 256


class Dataset:
    """What a step gets depends only on the seed and the step, so there is no cursor to save."""

    def __init__(self, config: Any, spec: ModelSpec) -> None:
        self._config, self._spec = config, spec
        self._tokenizer = load_tokenizer(spec.tokenizer_folder, config.chat_template)
        self._vocabulary = read_model_config(spec.folder).get("vocab_size")

    @classmethod
    def check(cls, config: Any) -> None:
        """Refuse what shows without a tokenizer. Under a launcher all rows are read, to spare a wait in a queue."""

    @classmethod
    def check_tokens(cls, config: Any, spec: ModelSpec) -> None:
        """Before a wait in a queue, refuse what tokenising the first rows shows."""

    def load(self) -> int:
        """Read the data, and return the number of rows in an epoch."""
        # The smaller go first, so that a mistake in them shows at once.
        self._held_out = {name: self._load_held_out(name) for name in self._config.eval.names}
        if not self._config.trains:
            return 0
        rows = self._load()
        snapshot.current().data.require_same(self._config.dataset.path, data_files(self._config.dataset))
        return rows

    def _load(self) -> int:
        raise NotImplementedError

    def _load_held_out(self, name: str) -> list[Any]:
        raise NotImplementedError


class Prompts(Dataset):
    """Prompts for the policy."""

    def __init__(self, config: Config, spec: ModelSpec) -> None:
        super().__init__(config, spec)
        self._tools = describe_tools(
            self._tokenizer, config.environment, config.chat_template_kwargs, config.tool_parser
        )

    @classmethod
    def check(cls, config: Config) -> None:
        unsettled = replace(config, max_res_tokens=given(config.max_res_tokens, 1 << 62))
        specs, replicas = configured_rewards(unsettled), config.services.reward_actor.num_replicas
        readers: list[Any] = [RewardFunction(spec) for spec in specs if spec.is_function]
        readers += [Judge(spec, replicas) for spec in specs if spec.fn == JUDGE]
        readers.append(AgentCode(config) if config.agent else EnvironmentCode(config.environment))
        # A rollout gets the whole row.
        unread = [name for name in PARTS_OF_A_PROMPT if not (config.rollout or any(r.takes(name) for r in readers))]
        for source in data_sources(config):
            found = survey(source, whole=config.provisioner.launcher != "local", unread=unread)
            for reader in readers:
                try:
                    reader.check(*found)
                except InputError:  # Only later rows may have the column.
                    reader.check(*(found := survey(source, whole=True)))

    def _load(self) -> int:
        config = self._config
        settings = (config.max_req_tokens, config.seed, self._vocabulary, self._tools, config.chat_template_kwargs)
        self._train = PromptSet(config.dataset, self._tokenizer, *settings)
        return len(self._train)

    def _load_held_out(self, name: str) -> list[tuple[Row, tuple[int, ...]]]:
        encode = prompt_encoder(self._config, self._tokenizer, self._tools)
        return read_held_out(self._config, name, encode, self._spec.max_tokens, self._vocabulary)

    def prompt(self, slot: Slot, attempt: int = 0) -> Prompt:
        position = position_of(slot, attempt, self._config, self._train.span)
        prompt = Prompt(slot, *self._train.at(position), attempt=attempt)
        with prompt.metric_scope():
            _record(1, len(prompt.token_ids), position // len(self._train))
        return prompt

    def held_out(self, step: int, name: str) -> list[Prompt]:
        items = enumerate(self._held_out[name])
        return [Prompt(Slot(step, index), row, ids, held_out=True, eval_set=name) for index, (row, ids) in items]


class Sequences(Dataset):
    """Rows that are tokenised at load. A subclass says how they are read, and which sequences make a group."""

    def rows(self, source: DatasetConfig, limit: int | None) -> Any:
        """The source's first `limit` usable rows, or all, as `PreparedRows`."""
        raise NotImplementedError

    def groups(self, row: list[Example]) -> list[list[Example]]:
        raise NotImplementedError

    @classmethod
    def check_tokens(cls, config: OfflineConfig, spec: ModelSpec) -> None:
        for source in data_sources(config):
            cls(config, spec).rows(source, _TOKENISED_ROWS)

    def _load(self) -> int:
        from forge.data.prepared import is_prepared  # The controller imports this module, and does without pyarrow.

        self._train = self.rows(self._config.dataset, None)
        self._maps_users_file = is_prepared(self._config.dataset.path)
        return len(self._train)

    def _load_held_out(self, name: str) -> list[list[Example]]:
        rows = self.rows(eval_source(self._config, name), count := given(self._config.eval.of(name).max_prompts, None))
        return [rows[index] for index in range(len(rows))[:count]]

    def batch(self, step: int) -> Batch:
        from forge.data.examples import rows_of_step

        if self._maps_users_file:
            snapshot.current().data.require_unchanged(self._config.dataset.path, is_open=True)
        indices = rows_of_step(step, len(self._train), self._config)
        groups = self._as_groups([self._train[index] for index in indices], step, held_out=False)
        samples = [sample for group in groups for sample in group.samples]
        with groups[0].prompt.metric_scope():
            _record(len(samples), sum(map(len, samples)) / len(samples), (step * len(indices) - 1) // len(self._train))
            record_metric("dataset/sample/count_target_tokens", sum(one.targets for one in samples), Reduce.SUM)
        return Batch(step, groups)

    def held_out(self, step: int, name: str) -> tuple[Group, ...]:
        return self._as_groups(self._held_out[name], step, held_out=True, name=name)

    def _as_groups(self, rows: Sequence[list[Example]], step: int, held_out: bool, name: str = "") -> tuple[Group, ...]:
        return tuple(
            Group(
                Prompt(Slot(step, index), _NO_ROW, (), held_out, eval_set=name),
                tuple(Episode((Sample(one.token_ids, one.loss_mask),)) for one in examples),
            )
            for index, examples in enumerate(group for row in rows for group in self.groups(row))
        )


class Conversations(Sequences):
    """Chats whose answers are the targets. Each sequence is a group of one episode."""

    @classmethod
    def check(cls, config: OfflineConfig) -> None:
        from forge.data.prepared import is_prepared

        for source in data_sources(config):
            for _ in () if is_prepared(source.path) else islice(read_conversations(source), _checked_rows(config)):
                pass

    def rows(self, source: DatasetConfig, limit: int | None) -> Any:
        from forge.data.examples import load_rows

        return load_rows(source, self._config, self._tokenizer, self._vocabulary, limit)

    def groups(self, row: list[Example]) -> list[list[Example]]:
        return [[example] for example in row]


class Preferences(Sequences):
    """Pairs of answers. Each is a group of two episodes: the chosen, and then the rejected."""

    @classmethod
    def check(cls, config: OfflineConfig) -> None:
        for source in data_sources(config):
            check_pairs(source, _checked_rows(config))

    def rows(self, source: DatasetConfig, limit: int | None) -> Any:
        from forge.data.examples import cached_rows

        config = self._config
        pairs = read_pairs(source, self._tokenizer, config.max_sequence_tokens, config.chat_template_kwargs, limit)
        return cached_rows(pairs, source, config, self._tokenizer, self._vocabulary)

    def groups(self, row: list[Example]) -> list[list[Example]]:
        return [row]


def _checked_rows(config: OfflineConfig) -> int | None:
    return HEAD_ROWS if config.provisioner.launcher == "local" else None


def _record(samples: int, length: float, epoch: int) -> None:
    record_metric("dataset/sample/count_samples_generated", samples, Reduce.SUM)
    record_metric("dataset/sample/avg_sample_len", length)
    record_metric("dataset/sample/current_epoch", epoch, Reduce.MAX)
