"""The agent that plays one episode of a task's environment against the endpoint."""

import asyncio
import json
import os
from contextvars import Context
from itertools import count
from pathlib import Path
from typing import Any

import verifiers.v1 as vf
from verifiers.v1.clients.eval import EvalClient

from forge.environments.verifiers_env.harness import loopback_client
from forge.environments.verifiers_env.loading import load_environment
from forge.environments.verifiers_env.tasks import rebuilt
from forge.observability import record_metric

_served: dict[str, tuple[asyncio.Future[tuple[vf.Env, str]], asyncio.Task[None]]] = {}
_numbers = count()


class _PolicyClient(EvalClient):
    def __init__(self, base_url: str, api_key: str) -> None:
        self.base_url, self.api_key, self.client = base_url, api_key, loopback_client()
        self.headers: dict[str, str] = {}


async def play(base_url: str, api_key: str, model: str, verifiers_env: str, task: dict[str, Any]) -> float | None:
    if verifiers_env not in _served:
        ready = asyncio.get_running_loop().create_future()
        _served[verifiers_env] = ready, asyncio.create_task(_serve(verifiers_env, ready), context=Context())
    environment, agent = await asyncio.shield(_served[verifiers_env][0])
    # verifiers 0.4 reads a key only from a variable, and its proxy keeps the client that it makes for each config for
    # ever. So the proxy is lent a client, under a config that is this episode's alone.
    config = vf.EvalClientConfig(base_url=base_url, api_key_var=f"FORGE_EPISODE_{next(_numbers)}")
    clients = environment._interception.clients
    clients[key := config.model_dump_json()] = _PolicyClient(base_url, api_key)
    try:
        episode = await environment.run_episode(rebuilt(environment, task), vf.ModelContext(model, config))
    finally:
        await clients.pop(key).close()
    trace = _scored_trace(environment, episode, agent)
    for name, reward in trace.rewards.items():
        record_metric(f"environment/rewards/{name}", reward.score)
    for name, value in trace.metrics.items():
        if value is not None:
            record_metric(f"environment/metrics/{name}", value)
    return trace.reward if trace.rewards else None


async def _serve(settings: str, ready: asyncio.Future[tuple[vf.Env, str]]) -> None:
    """Keep what the episodes of this process share, such as tool servers, until the process closes."""
    try:
        environment, agent = load_environment(json.loads(settings))
        _let_tool_servers_import(environment)
        async with environment.serving():
            ready.set_result((environment, agent))
            await asyncio.Future()
    except Exception as error:
        del _served[settings]
        if ready.done():
            raise
        ready.set_exception(error)


def _let_tool_servers_import(environment: vf.Env) -> None:
    """They start in a folder of their own, and would not find a taskset that is in the working directory."""
    module = Path(vf.import_taskset(environment.config.taskset.id).__file__)
    if Path.cwd() in module.parents[:2]:
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, (os.environ.get("PYTHONPATH"), os.getcwd())))


def _scored_trace(environment: vf.Env, episode: vf.Episode, agent: str) -> vf.Trace:
    """The policy's trace. Raises where verifiers has only noted an error, and left a reward of 0."""
    traces = episode.by_agent.get(agent, [])
    if not (environment.complete(episode) and all(trace.ok for trace in traces)):
        errors = [*(trace.last_error for trace in episode.traces if not trace.ok), episode.last_error]
        error = next(filter(None, errors), None)
        raise RuntimeError(f"{error.traceback or ''}{error.type}: {error.message}" if error else "it is not complete")
    if len(traces) != 1:
        raise RuntimeError(
            f"the environment ran {agent} {len(traces)} times, and an episode has one reward; "
            "for several attempts at a task, use group_size"
        )
    if not traces[0].agent.trainable:
        raise RuntimeError(f"the policy plays {agent}, which is not to be trained; give that one a client in options")
    if unscored := [name for name, reward in traces[0].rewards.items() if reward is None]:
        raise TimeoutError(f"scoring ended before it gave {', '.join(unscored)}")
    return traces[0]
