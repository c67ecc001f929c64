"""Loads an environment so that it stays on this host, where `verifiers` would default to its maker's cloud."""

import importlib
import json
import os
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import verifiers.v1 as vf
from verifiers.v1.configs.agent import agent_config_fields
from verifiers.v1.configs.client import PRIME_INFERENCE_HOST
from verifiers.v1.interception import InterceptionServerConfig
from verifiers.v1.runtimes import runtime_is_local

from forge.environments.verifiers_env import harness
from forge.errors import InputError
from forge.observability import notice

_NO_URL = "unset://give-this-client-a-base-url"


def import_taskset(name: str) -> None:
    """Import an installed taskset, or one in the working directory."""
    # A client without a base_url, such as a judge that a reward makes, would otherwise call Prime's service.
    os.environ.setdefault("PRIME_INFERENCE_URL", _NO_URL)
    if (folder := os.getcwd()) not in sys.path:
        sys.path.append(folder)
        importlib.invalidate_caches()
    try:
        module = vf.import_taskset(name)
    except ModuleNotFoundError as error:
        raise InputError(f"it is neither installed nor in {folder}, or lacks a package: {error.__cause__}") from None
    except AttributeError as error:
        if "module 'verifiers' has no" in str(error):
            raise _too_old() from None
        raise
    if hasattr(module, "load_environment") and not any(map(_is_taskset, vars(module).values())):
        raise _too_old()


def _is_taskset(value: Any) -> bool:
    return isinstance(value, type) and issubclass(value, vf.Taskset)


def _too_old() -> InputError:
    return InputError(
        "it is written for the load_environment API, which verifiers 0.4 has dropped; port it to a Taskset"
    )


def load_environment(settings: Mapping[str, Any]) -> tuple[vf.Env, str]:
    """The environment of an `[env]` block, and the name of the agent that the policy plays."""
    import_taskset(settings["taskset"]["id"])
    text = json.dumps(settings)
    config = vf.resolve_env_config(json.loads(text))  # It changes what it is given.
    agents = agent_config_fields(config)
    if len(played := [name for name, agent in agents.items() if not agent.client]) != 1:
        raise InputError(
            f"the policy plays exactly one agent, as an episode has one reward, and this has {', '.join(agents)}; "
            "give each of the others a model and a client.base_url in options"
        )
    if (policy := agents[name := played[0]]).model:
        raise InputError(f"{name}.model is {policy.model}, but the policy plays that agent; set it to null in options")
    if any(one.max_retries or one.rules for one in (config.retries, policy.retries)):
        notice(f"{config.env_id} is not retried, since the tokens of a failed try would be trained with the next")
    agents[name] = policy.model_copy(update={"retries": vf.RetryConfig()})
    agents = {key: _on_this_host(key, one, config) for key, one in agents.items()}
    if "interception" in settings:
        raise InputError("options.interception is for tunnels, and nothing here needs one")
    config = config.model_copy(update=agents | {"interception": InterceptionServerConfig()})
    _refuse_remote(config, "", text)
    environment = vf.load_environment(config)
    taskset = environment.taskset
    for toolset in (*taskset.toolsets(taskset.config), *taskset.task_type().toolsets(taskset.config.task)):
        _refuse_remote(toolset.config, f"{type(toolset).__name__}'s ", text)
    return environment, name


def _on_this_host(name: str, agent: vf.AgentConfig, config: vf.EnvConfig) -> vf.AgentConfig:
    """Without a container the model is given no shell, unless both the harness and the runtime are asked for."""
    has_runtime = "runtime" in agent.model_fields_set
    if has_runtime and not isinstance(agent.runtime, vf.SubprocessConfig):
        return agent
    chosen = config.agent_harnesses()[name]
    if is_default := not agent.harness and chosen.id == "bash":
        notice(
            f"{config.env_id} runs on this host with no sandbox, so its {name} has its tasks' tools and no shell; "
            f"for a container with a shell, set {name}.runtime.type to docker in options"
        )
    if is_default or chosen.id == "null":
        chosen = harness.in_process(vf.HarnessConfig() if is_default else chosen)
    elif not has_runtime and vf.load_harness(chosen).EXECUTES_CODE:
        raise InputError(
            f"the harness {chosen.id} runs the model's commands; in options set {name}.runtime.type to docker, "
            "or to subprocess to run them on this host with no sandbox"
        )
    return agent.model_copy(update={"runtime": vf.SubprocessConfig(), "harness": chosen})


def _refuse_remote(config: Any, prefix: str, asked_for: str) -> None:
    for key, part in _parts(config, prefix):
        if isinstance(part, vf.RuntimeConfig.__origin__) and not runtime_is_local(part):
            raise InputError(
                f"{key}type is {part.type}, a remote service; set it to subprocess, docker, podman or apptainer"
            )
        url = part.base_url if isinstance(part, vf.BaseClientConfig) else ""
        if url == _NO_URL or (PRIME_INFERENCE_HOST in url and url not in asked_for):
            raise InputError(f"{key}base_url would default to Prime's hosted models; set it in options")


def _parts(value: Any, key: str) -> Iterator[tuple[str, Any]]:
    """Every config within a config, with the start of its keys."""
    if isinstance(value, vf.BaseConfig):
        yield key, value
        value = dict(value)
    if isinstance(value, dict | list | tuple):
        for name, inner in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _parts(inner, f"{key}{name}.")
