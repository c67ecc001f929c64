"""An episode of the user's own agent, which calls the policy through the endpoint."""

import os
from dataclasses import replace
from functools import partial

from forge.config.schema import Config
from forge.data.chat_format import ChatFormat
from forge.data.columns import as_messages
from forge.data.image_cells import for_clients, images_in
from forge.data.processor import takes_images
from forge.environments.handlers import AgentCode, Failure
from forge.observability import record_metric
from forge.rl.types import Episode
from forge.rollouts.chat_completions import Session
from forge.rollouts.endpoint import HOST, MODEL, Endpoint
from forge.rollouts.tasks import Generate, Outcome, Task, episodes_in_flight
from forge.workers import Lease, WorkerLost, WorkerPool


class Agents:
    may_observe = True

    def __init__(self, config: Config, chat: ChatFormat, cores: int, max_tokens: int) -> None:
        self._config, self._chat, workers = config, chat, config.environment.workers
        limit = (config.agent_timeout_s, "agent_timeout_s")
        self.pool = WorkerPool(partial(AgentCode, config), workers or cores, *limit, grows=not workers)
        self._endpoint = Endpoint(max_tokens, takes_images(chat.tokenizer))

    async def start(self) -> None:
        # Clients would send even their calls of this host to a proxy.
        exempt = ",".join(filter(None, (os.environ.get("no_proxy") or os.environ.get("NO_PROXY"), HOST)))
        if any(name.lower() in ("http_proxy", "all_proxy") for name in os.environ) and not exempt.startswith("*,"):
            os.environ.update(no_proxy=exempt, NO_PROXY=exempt)
        await self._endpoint.start()
        await self.pool.start()
        self._is_async = await self.pool.call("awaits")
        if not self._is_async:
            await self.pool.reserve(episodes_in_flight(self._config))

    async def close(self) -> None:
        await self.pool.close()
        await self._endpoint.close()

    async def play(self, task: Task, generate: Generate, tries: int) -> Outcome:
        row = task.row
        session = Session(self._config, self._chat, task.max_tokens, generate, row.chat_template_kwargs)
        own = {
            "base_url": self._endpoint.base_url,
            "model": MODEL,
            "messages": for_clients(as_messages(row.prompt, row.system)),
        }
        own |= {"prompt": for_clients(as_messages(row.prompt, None))} if images_in(row.prompt) else {}
        async with Lease(self.pool, self._is_async, tries) as lease:
            try:
                with self._endpoint.serving(session) as key:
                    values = task.values | own | {"api_key": key}
                    result = await lease.stay("solve", values, is_excused=lambda: session.waiting > 0)
            except WorkerLost as loss:
                if lease.may_try_again(loss):
                    raise
                result = Failure(str(loss))
        if not session.completions and not isinstance(result, Failure):
            result = Failure(
                "it returned without a completion from base_url" + "; its prompt fills the context" * session.ran_out
            )
        fault = result.text if isinstance(result, Failure) else None
        record_metric("environment/avg_turns", len(session.completions))
        episode = Episode.of(session.completions, None if fault else result, session.messages)
        return Outcome(
            replace(episode, truncated=episode.truncated or session.ran_out, environment_failed=bool(fault)), fault
        )
