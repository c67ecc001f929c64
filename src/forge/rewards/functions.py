"""Loads the config's `rewards` and calls its functions: in Forge's way, or as TRL's `GRPOTrainer` or verl does."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass, field, replace
from pathlib import PurePath
from typing import Any, Literal

from forge.config.keys import given
from forge.config.schema import Config, DatasetConfig, SourceConfig
from forge.config.user_code import is_async, load_callable
from forge.errors import InputError, suggest
from forge.images import for_lacking
from forge.observability import notice, record_metric
from forge.rewards import verl
from forge.rewards.builtin import BUILT_IN
from forge.rewards.options import is_number

JUDGE = "judge"

_STANDARD = ("prompt", "response", "target")
_ON_REQUEST = (
    "answer_text",
    "reasoning_text",
    "token_ids",
    "truncated",
    "messages",
    "environment_reward",
    "prompt_text",
)
_TRL = ("prompts", "completions", "completion_ids", "trainer_state", "log_metric", "log_extra")
_COLUMNS_THAT_TRL_DROPS = ("prompt", "completion", "completion_ids")


@dataclass(frozen=True)
class RewardSpec:
    fn: str
    """A built-in name, `file.py:function` or `module:function`. It is empty for a reward model."""
    name: str
    """The reward's name in metrics and messages."""
    weight: float = 1.0
    options: dict[str, Any] = field(default_factory=dict)
    """Keyword arguments for every call."""
    on_failure: float | Literal["skip"] | None = None
    """A failed reward's value, before the weight. `skip` leaves the episode out, and None is the group's worst."""
    model: str | None = None
    """A reward model's name or folder."""

    @property
    def is_function(self) -> bool:
        """Whether it is a `RewardFunction`, which the judge and reward models are not."""
        return self.fn != JUDGE and not self.model


def configured_rewards(config: Config) -> list[RewardSpec]:
    """Each of the run's rewards once, however many sources have it."""
    return distinct(rewards_by_source(config))


def distinct(by_source: Mapping[str, Sequence[RewardSpec]]) -> list[RewardSpec]:
    """A name stands for one reward in the whole run. Only its `weight` and `on_failure` may differ by source."""
    found: dict[str, RewardSpec] = {}
    for spec in (spec for specs in by_source.values() for spec in specs):
        first = found.setdefault(spec.name, spec)
        if (first.fn, first.model, first.options) != (spec.fn, spec.model, spec.options):
            raise InputError(
                f"two rewards are named {spec.name}, and differ in fn, model or options; give one another name"
            )
    return [*found.values()]


def rewards_by_source(config: Config) -> dict[str, list[RewardSpec]]:
    """The rewards of each of the `data_sources`, with the options that default to the run's other settings."""
    found, longest = {}, given(config.max_res_tokens, 1 << 62)
    for source in config.data_sources():
        with about(source):
            specs = parse_rewards(source.rewards)
            found[source.name] = [_with_lengths(one, longest) if one.fn == "length_penalty" else one for one in specs]
        if not (config.environment.fn or config.agent or config.rollout) and any(s.fn == "environment" for s in specs):
            raise InputError(
                "the reward environment needs a class in environment.fn, an agent or a rollout; "
                "tools alone give no reward"
            )
    return found


@contextmanager
def about(source: SourceConfig) -> Iterator[None]:
    """Have a refusal say which data it is about, where the run has several."""
    try:
        yield
    except InputError as error:
        raise InputError(f"for {source.name.rstrip('/')}, {error}" if source.name else str(error)) from None


def parse_rewards(entries: Sequence[Any]) -> list[RewardSpec]:
    specs: list[RewardSpec] = []
    for position, entry in enumerate(entries):
        where = f"rewards[{position}]"
        entry = {"fn": entry} if isinstance(entry, str) else entry
        if not isinstance(entry, dict):
            raise InputError(f"{where}={entry!r} must be a name, or {{fn: name, weight: number}}")
        for key in entry:
            if key not in (keys := ("fn", "model", "name", "weight", "options", "on_failure")):
                raise InputError(f"unknown key {where}.{key}; {suggest(str(key), keys)}")
        if "fn" in entry and "model" in entry:
            raise InputError(f"{where} has both fn and model; a judge's model goes in its options")
        kind, weight = "model" if "model" in entry else "fn", entry.get("weight", 1.0)
        if not isinstance(source := entry.get(kind), str) or not source:
            raise InputError(f"{where}.{kind} must name a reward")
        fn, model = ("", source) if kind == "model" else (source, None)
        if not is_number(weight):
            raise InputError(f"{where}.weight={weight!r} must be a number")
        options = entry.get("options", {})
        if not isinstance(options, dict) or not all(isinstance(key, str) for key in options):
            raise InputError(f"{where}.options={options!r} must be {{parameter: value}}")
        on_failure = entry.get("on_failure")
        if on_failure not in (None, "skip") and not is_number(on_failure):
            raise InputError(f"{where}.on_failure={on_failure!r} must be skip or a number")
        name = str(entry.get("name") or (PurePath(model).name or "model" if model else fn.rpartition(":")[2]))
        if name == "total" or any(spec.name == name for spec in specs):
            raise InputError(f"{where}: the name {name} is taken; write {{{kind}: {source}, name: another}}")
        specs.append(RewardSpec(fn, name, float(weight), options, on_failure, model))
    return specs


def _with_lengths(spec: RewardSpec, max_res_tokens: int) -> RewardSpec:
    for key, value in spec.options.items():
        if key in ("max_tokens", "ramp_tokens") and (type(value) is not int or value < 1):
            raise InputError(f"the reward {spec.name}: {key}={value!r} must be a whole number above 0")
    max_tokens = spec.options.get("max_tokens", max_res_tokens)
    # DAPO's ramp is 4,096 of 20,480 tokens.
    options = {"max_tokens": max_tokens, "ramp_tokens": max(1, max_tokens // 5)} | spec.options
    if options["ramp_tokens"] > max_tokens:
        raise InputError(f"the reward {spec.name}: ramp_tokens must be at most max_tokens={max_tokens}")
    return replace(spec, options=options)


def load_reward(fn: str) -> Callable[..., Any]:
    if ":" in fn:
        return load_callable(fn, "the reward")
    if fn not in BUILT_IN:
        raise InputError(f"unknown reward {fn}; {suggest(fn, [*BUILT_IN, JUDGE])} (your own is file.py:function)")
    return BUILT_IN[fn]


@dataclass(frozen=True)
class TrainerState:
    """The fields of `transformers.TrainerState` that rewards use for schedules."""

    global_step: int = 0
    """The steps done before the one that trains this group."""
    max_steps: int = 0


@dataclass(frozen=True)
class Problem:
    """What the responses of a group share."""

    prompt: Any
    target: Any
    columns: dict[str, Any] = field(default_factory=dict)
    prompt_text: str = ""
    """The prompt after the chat template. It is decoded only if a reward names it."""
    trainer_state: TrainerState = TrainerState()
    system: str | None = None
    """The system prompt, which goes before a prompt that has none."""
    data_source: str = ""
    """What verl's functions get where the row has no such column."""
    source: str = ""
    """The name of its data, which decides its rewards."""

    def within(self, dataset: DatasetConfig) -> "Problem":
        """With the data set's path as its `data_source`, unless it has its own."""
        return replace(self, data_source=self.data_source or dataset.path)


@dataclass(frozen=True)
class Response:
    text: str
    """The whole turn, with its reasoning."""
    token_ids: Sequence[int] = ()
    truncated: bool = False
    messages: list[dict[str, Any]] | None = None
    environment_reward: float | None = None
    environment_failed: bool = False
    answer: str | None = None
    """The text without its reasoning, or None where that is all of it."""
    reasoning: str = ""


@dataclass(frozen=True)
class Needs:
    whole_group: bool
    prompt_text: bool
    environment_reward: bool
    is_async: bool = False


class RewardFunction:
    """A loaded reward, which knows what to pass for each of its parameters."""

    def __init__(self, spec: RewardSpec) -> None:
        self.spec = spec
        self._function = load_reward(spec.fn)
        try:
            parameters = list(inspect.signature(self._function).parameters.values())
        except ValueError:
            raise InputError(f"the reward {spec.fn} has no named parameters; wrap it in a Python function") from None
        self._takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)
        self._parameters = {p.name: p for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)}
        # Some of TRL's own rewards name only `completion_ids`.
        self._is_trl = "completions" in self._parameters or "completion_ids" in self._parameters
        self.is_verl = not self._is_trl and verl.is_compute_score(self._parameters)
        whole_group = self._is_trl or (self.is_verl and "solution_strs" in self._parameters)
        named = () if whole_group else self._parameters
        self.needs = Needs(whole_group, "prompt_text" in named, "environment_reward" in named, is_async(self._function))
        self._given: tuple[str, ...] = (*_TRL, "target") if whole_group else (*_STANDARD, *_ON_REQUEST)
        if self.is_verl:
            self._given = verl.BATCH_ARGUMENTS if whole_group else (*verl.ARGUMENTS, *verl.OTHER_NAMES, *self._given)

    def takes(self, column: str) -> bool:
        """Whether it names the column. Every reward for TRL has `**kwargs`, whatever it reads."""
        return column in self._parameters

    def check(self, columns: Sequence[str], has_target: bool) -> None:
        """Refuse a parameter that data with these columns cannot fill, or could fill in two ways."""
        fn = self.spec.fn
        if self._is_trl:
            columns = [column for column in columns if column not in _COLUMNS_THAT_TRL_DROPS]
        self._check_options()
        if fn not in BUILT_IN:
            self._check_clashes(columns)
        available = {*self._given, *columns, *self.spec.options}
        for name, parameter in self._parameters.items():
            if parameter.default is parameter.empty and name not in available:
                raise InputError(
                    f"the reward {fn} has a parameter {name}, which is not a column of the data, one of its options, "
                    f"or one of {', '.join(self._given)}; {suggest(name, available)}"
                )
        if has_target or not (self.is_verl or "target" in self._parameters):
            return
        if fn not in BUILT_IN:
            # Users' rewards often have the parameter only because the usual signature does.
            notice(f"the reward {self.spec.name} gets None as its target; dataset.target_key can name a column for it")
        elif self._parameters["target"].default is inspect.Parameter.empty:
            raise InputError(f"the reward {fn} needs a target; name its column in dataset.target_key")

    def _check_options(self) -> None:
        ours = set(self._given) - {"data_source"}
        settable = self._parameters.keys() - ours
        for name in self.spec.options:
            if name in ours or not (name in settable or self._takes_all):
                raise InputError(f"the reward {self.spec.fn} has no option {name}; {suggest(name, settable)}")

    def _check_clashes(self, columns: Sequence[str]) -> None:
        ours = _TRL if self._is_trl else self._parameters.keys() & _ON_REQUEST
        if self.is_verl:
            ours = self._parameters.keys() & {*_ON_REQUEST, "solution_str", *verl.OTHER_NAMES}
        for name in columns:
            if name in ours:
                raise InputError(
                    f"the reward {self.spec.fn} gets {name} from Forge, but the data has a column {name} too; "
                    "rename the column"
                )
            if name in self.spec.options:
                raise InputError(f"the reward {self.spec.fn}: {name} is both an option and a column of the data")
        if "response" in columns and "response" in self._parameters and not self.needs.whole_group:
            notice(f"the reward {self.spec.name} gets the model's response, and not the data's column response")

    def __call__(self, problem: Problem, responses: Sequence[Response]) -> Any:
        """Call with the values that it names. A column that this row lacks is its default, or else empty."""
        if self.is_verl:
            values = self._verl_values(problem, responses)
        elif self._is_trl:
            values = _trl_values(problem, responses)
            if "target" in self._parameters:
                values.setdefault("target", [problem.target] * len(responses))
        else:
            values = self._plain_values(problem, *responses)
        values |= self.spec.options
        arguments = values if self._takes_all else {}
        positional = []
        for name, parameter in self._parameters.items():
            missing = [for_lacking(name) for _ in responses] if self.needs.whole_group else for_lacking(name)
            arguments[name] = values.get(name, missing if parameter.default is parameter.empty else parameter.default)
            if parameter.kind is parameter.POSITIONAL_ONLY:
                positional.append(arguments.pop(name))
        return self._function(*positional, **arguments)

    def _verl_values(self, problem: Problem, responses: Sequence[Response]) -> dict[str, Any]:
        """Its `**kwargs` get only what verl passes."""
        if self.needs.whole_group:
            columns = {name: [value] * len(responses) for name, value in self._required_columns(problem).items()}
            return columns | verl.batch_arguments(problem, responses)
        own = self._plain_values(problem, *responses) | dict.fromkeys(verl.OTHER_NAMES, responses[0].text)
        return {name: own[name] for name in own.keys() & self._parameters} | verl.arguments(problem, *responses)

    def _required_columns(self, problem: Problem) -> dict[str, Any]:
        required = [name for name, parameter in self._parameters.items() if parameter.default is parameter.empty]
        return {name: problem.columns[name] for name in required if name in problem.columns}

    def _plain_values(self, problem: Problem, response: Response) -> dict[str, Any]:
        on_request = {
            "answer_text": response.text if response.answer is None else response.answer,
            "reasoning_text": response.reasoning,
            "token_ids": list(response.token_ids) if "token_ids" in self._parameters else None,
            "truncated": response.truncated,
            "messages": response.messages,
            "environment_reward": response.environment_reward,
            "prompt_text": problem.prompt_text,
        }
        named = {name: value for name, value in on_request.items() if name in self._parameters}
        # A column that happens to share the name of an option of a built-in or of verl's, as `score`, must not set it.
        columns = self._required_columns(problem) if self.spec.fn in BUILT_IN or self.is_verl else problem.columns
        return columns | named | {"prompt": problem.prompt, "response": response.text, "target": problem.target}


def _trl_values(problem: Problem, responses: Sequence[Response]) -> dict[str, Any]:
    def repeated(value: Any) -> list[Any]:
        # Copies, as a reward may append each completion to its prompt.
        return [deepcopy(value) for _ in responses]

    def completion(response: Response) -> Any:
        if isinstance(problem.prompt, str):
            return response.text
        return response.messages or [{"role": "assistant", "content": response.text}]

    columns = {name: repeated(value) for name, value in problem.columns.items() if name not in _COLUMNS_THAT_TRL_DROPS}
    return columns | {
        "prompts": repeated(problem.prompt),
        "completions": [completion(response) for response in responses],
        "completion_ids": [list(response.token_ids) for response in responses],
        "trainer_state": problem.trainer_state,
        "log_metric": lambda name, value: record_metric(name, value),
        # It adds columns to a table that only TRL has.
        "log_extra": lambda column, values: None,
    }
