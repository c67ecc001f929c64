"""What an algorithm trains on: prompts to sample from, or sequences as they are. The dataset actor holds one."""

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

from forge.config import snapshot
from forge.config.keys import given
from forge.config.model import ModelSpec, read_model_config
from forge.config.schema import Config, DatasetConfig, OfflineConfig, SourceConfig
from forge.data.columns import PARTS_OF_A_PROMPT
from forge.data.conversations import read_conversations
from forge.data.image_cells import images_in
from forge.data.masking import Example
from forge.data.mixture import turn_at
from forge.data.preferences import check_pairs, images_of_pairs, read_pairs
from forge.data.prompts import PromptSet, prompt_encoder, read_held_out, require_unchanged, with_system_prompt
from forge.data.rows import HEAD_ROWS, Row, read_rows, survey
from forge.data.sources import data_files
from forge.data.tokenizer import describe_tools, load_run_tokenizer
from forge.environments.handlers import AgentCode, EnvironmentCode
from forge.errors import InputError
from forge.images import Image
from forge.observability import Reduce, record_metric
from forge.rewards.functions import JUDGE, RewardFunction, about, configured_rewards, rewards_by_source
from forge.rewards.judge import Judge
from forge.rl.types import Batch, Episode, Group, Prompt, Sample, Slot
from forge.rl.zero_variance import position_of

_NO_ROW = Row("", None, {}, "")
_TOKENISED_ROWS = 256


class Dataset:
    """What a step gets depends only on the seed and the step, so there is no cursor to save."""

    def __init__(self, config: Any, spec: ModelSpec) -> None:
        self._config, self._spec = config, spec
        self._tokenizer = load_run_tokenizer(spec, config.chat_template)
        self._vocabulary = read_model_config(spec.folder).get("vocab_size")

    @classmethod
    def check(cls, config: Any) -> None:
        """Refuse what shows without a tokenizer. Under a launcher all rows are read, to spare a wait in a queue."""

    @classmethod
    def check_tokens(cls, config: Any, spec: ModelSpec) -> None:
        """Before a wait in a queue, refuse what tokenising the first rows shows."""

    @classmethod
    def images(cls, source: DatasetConfig) -> Iterator[list[Image]]:
        """The images of each of a source's rows."""
        return iter(())

    def load(self) -> int:
        """Read the data, and return the number of rows in an epoch."""
        # The smaller go first, so that a mistake in them shows at once.
        self._held_out = {name: self._load_held_out(name) for name in self._config.eval.names}
        if not self._config.reads_dataset:
            return 0
        rows = self._load()
        for version, source in zip(snapshot.current().data, self._config.training_sources(), strict=False):
            version.require_same(source.path, data_files(source))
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
        specs, replicas = configured_rewards(config), config.services.reward_actor.num_replicas
        loaded: dict[str, Any] = {spec.name: RewardFunction(spec) for spec in specs if spec.is_function}
        loaded |= {spec.name: Judge(spec, replicas) for spec in specs if spec.fn == JUDGE}
        player = AgentCode(config) if config.agent else EnvironmentCode(config.environment)
        for source, own in zip(config.data_sources(), rewards_by_source(config).values(), strict=True):
            readers = [*(loaded[spec.name] for spec in own if spec.name in loaded), player]
            # A rollout gets the whole row.
            unread = [name for name in PARTS_OF_A_PROMPT if not (config.rollout or any(r.takes(name) for r in readers))]
            found = survey(source, whole=config.provisioner.launcher != "local", unread=unread)
            for reader in readers:
                try:
                    reader.check(*found)
                except InputError:  # Only later rows may have the column.
                    with about(source):
                        reader.check(*(found := survey(source, whole=True)))

    @classmethod
    def images(cls, source: DatasetConfig) -> Iterator[list[Image]]:
        return (images_in(row.prompt) for row in (() if source.is_reasoning_gym else read_rows(source)))

    def _load(self) -> int:
        self._sources = self._config.training_sources()
        self._train = [*map(self._prompt_set, self._sources)]
        return sum(map(len, self._train))

    def _prompt_set(self, source: SourceConfig) -> PromptSet:
        config = self._config
        seed = f"{config.seed}/{source.name}" if source.name else config.seed
        settings = (config.max_req_tokens, seed, self._vocabulary, self._tools, config.chat_template_kwargs)
        return PromptSet(source, self._tokenizer, *settings)

    def _load_held_out(self, name: str) -> list[tuple[Row, tuple[int, ...]]]:
        encode = prompt_encoder(self._config, self._tokenizer, self._tools)
        return read_held_out(self._config, name, encode, self._spec.max_tokens, self._vocabulary)

    def prompt(self, slot: Slot, attempt: int = 0) -> Prompt:
        """All of a slot's tries are from one source, so that what is trained follows the weights."""
        place = (slot.step - 1) * self._config.prompts_per_step + slot.index
        index, first = turn_at(place, [source.weight for source in self._sources])
        source, prompts = self._sources[index], self._train[index]
        row, token_ids = prompts.at(position := position_of(first, attempt, self._config, prompts.span))
        prompt = Prompt(slot, with_system_prompt(row, source), token_ids, attempt=attempt, source=source.name)
        with prompt.metric_scope():
            _record(1, len(token_ids), epoch := position // len(prompts))
            if source.name:
                record_metric(f"dataset/{source.name}/current_epoch", epoch, Reduce.MAX)
                for one in self._sources:
                    record_metric(f"dataset/{one.name}/count_prompts", one is source, Reduce.SUM)
        return prompt

    def held_out(self, step: int, name: str) -> list[Prompt]:
        where = {"held_out": True, "eval_set": name, "source": self._config.eval_source(name).name}
        return [Prompt(Slot(step, index), row, ids, **where) for index, (row, ids) in enumerate(self._held_out[name])]


class Sequences(Dataset):
    """Rows that are tokenised at load. A subclass says how they are read, and which sequences make a group."""

    def rows(self, source: DatasetConfig, limit: int | None) -> Any:
        """The source's first `limit` usable rows, or all, as `PreparedRows`."""
        raise NotImplementedError

    def groups(self, row: list[Example]) -> list[list[Example]]:
        raise NotImplementedError

    @classmethod
    def check_tokens(cls, config: OfflineConfig, spec: ModelSpec) -> None:
        for source in config.data_sources():
            cls(config, spec).rows(source, _TOKENISED_ROWS)

    def _load(self) -> int:
        from forge.data.prepared import is_prepared  # The controller imports this module, and does without pyarrow.

        self._train = self.rows(self._config.dataset, None)
        self._maps_users_file = is_prepared(self._config.dataset.path)
        return len(self._train)

    def _load_held_out(self, name: str) -> list[list[Example]]:
        rows = self.rows(self._config.eval_source(name), count := given(self._config.eval.of(name).max_prompts, None))
        return [rows[index] for index in range(len(rows))[:count]]

    def batch(self, step: int) -> Batch:
        from forge.data.examples import rows_of_step

        if self._maps_users_file:
            require_unchanged(self._config.dataset)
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
                tuple(Episode((Sample(one.token_ids, one.loss_mask, images=one.images),)) for one in examples),
            )
            for index, examples in enumerate(group for row in rows for group in self.groups(row))
        )


class Conversations(Sequences):
    """Chats whose answers are the targets. Each sequence is a group of one episode."""

    @classmethod
    def check(cls, config: OfflineConfig) -> None:
        from forge.data.prepared import is_prepared

        for source in config.data_sources():
            for _ in () if is_prepared(source.path) else islice(read_conversations(source), _checked_rows(config)):
                pass

    @classmethod
    def images(cls, source: DatasetConfig) -> Iterator[list[Image]]:
        from forge.data.examples import images_of_rows

        return images_of_rows(source)

    def rows(self, source: DatasetConfig, limit: int | None) -> Any:
        from forge.data.examples import load_rows

        return load_rows(source, self._config, self._tokenizer, self._vocabulary, limit)

    def groups(self, row: list[Example]) -> list[list[Example]]:
        return [[example] for example in row]


class Preferences(Sequences):
    """Pairs of answers. Each is a group of two episodes: the chosen, and then the rejected."""

    @classmethod
    def check(cls, config: OfflineConfig) -> None:
        for source in config.data_sources():
            check_pairs(source, _checked_rows(config))

    @classmethod
    def images(cls, source: DatasetConfig) -> Iterator[list[Image]]:
        return images_of_pairs(source)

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
