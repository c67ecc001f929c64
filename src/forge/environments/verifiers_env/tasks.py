"""An environment's tasks as records. Each names its environment, so that any worker can play it."""

import json
from collections.abc import Iterator
from typing import Any

import verifiers.v1 as vf
from verifiers.v1.utils.compile import resolve_runtime_config, validate_pairing

from forge.config.schema import VERIFIERS_PREFIX, DatasetConfig
from forge.environments.verifiers_env.harness import messages_of
from forge.environments.verifiers_env.loading import import_taskset, load_environment
from forge.errors import InputError
from forge.observability import notice


def environment_records(config: DatasetConfig) -> Iterator[tuple[str, dict[str, Any]]]:
    try:
        yield from _records(config)
    except InputError as error:
        raise InputError(f"{config.path}: {error}") from None
    except Exception as error:
        raise InputError(f"{config.path} cannot be loaded: {type(error).__name__}: {error}") from None


def rebuilt(environment: vf.Env, data: dict[str, Any]) -> vf.Task:
    """The task of a record, made as the servers of `verifiers` make it."""
    kind = environment.taskset.task_type()
    return kind(kind.data_type().model_validate(data), environment.config.taskset.task)


def _records(config: DatasetConfig) -> Iterator[tuple[str, dict[str, Any]]]:
    settings = _settings(config)
    selection = vf.SelectConfig.model_validate(settings.pop("select", {}))
    environment, agent = load_environment(settings)
    tasks, text = environment.taskset.select(selection), json.dumps(settings)
    if not tasks.bounded and not config.streaming:
        raise InputError("its tasks never end; set select.limit in options, or dataset.streaming=true")
    for number, task in enumerate(tasks):
        data, source = task.data.model_dump(mode="json"), f"{config.path}:{task.data.idx}"
        if not number:
            _check(environment, getattr(environment.config, agent), task, data)
        # This prompt is only measured and shown. The model gets what the environment sends.
        opening = [] if task.data.prompt else [{"role": "user", "content": task.data.name or source}]
        yield source, {"prompt": messages_of(task.data) + opening, "task": data, "verifiers_env": text}


def _settings(config: DatasetConfig) -> dict[str, Any]:
    """The options, with the taskset's id and split."""
    for key in ("subset", "revision", "prompt_key", "system_prompt"):
        if getattr(config, key):
            raise InputError(f"{key} does not apply to it; its own settings go in options.taskset")
    if not (name := config.path.removeprefix(VERIFIERS_PREFIX)).rpartition("/")[2] or "." in name.partition("@")[0]:
        raise InputError("write the name of its package or top-level module, as in verifiers:my_env")
    import_taskset(name)
    if not isinstance(own := config.options.get("taskset", {}), dict) or "id" in own:
        raise InputError("options.taskset must hold keys and values, and no id, which the path gives")
    if "split" in vf.taskset_config_type(name).model_fields:
        if own.get("split", config.split) != config.split:
            raise InputError(f"options.taskset.split differs from split={config.split}; set only the latter")
        own = own | {"split": config.split}
    elif config.split not in ("train", "test"):
        raise InputError(f"it has no splits, and so no {config.split}; choose tasks with options.select")
    elif config.split == "test" and "select" not in config.options:
        notice(f"{config.path} has no test split, so all of its tasks are used; hold some out with options.select")
    return config.options | {"taskset": own | {"id": name}}


def _check(environment: vf.Env, agent: vf.AgentConfig, task: vf.Task, data: dict[str, Any]) -> None:
    """Refuse now what would fail, or be scored differently, in every episode."""
    if type(copy := rebuilt(environment, data)) is not type(task) or copy.config != task.config:
        raise InputError("its load must make each task as the declared Task(data, self.config.task), as workers do")
    if isinstance(environment, vf.SingleAgentEnv):  # Another may change the task before an agent gets it.
        harness = vf.load_harness(environment.config.agent_harnesses()["agent"])
        try:
            validate_pairing(harness, type(task), resolve_runtime_config(agent.runtime, task))
        except ValueError as error:
            raise InputError(f"{error} (here the runtime is options.agent.runtime.type)") from None
