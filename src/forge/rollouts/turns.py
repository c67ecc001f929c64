"""An episode of several turns, between which tools or an environment answer.

    prompt | sampled … stop | observation | sampled … stop | observation | sampled … stop

Each prompt continues the ids so far, unless the chat template would show the model something else. The `Transcript`
decides that, and the episode then has several samples.
"""

import asyncio
from dataclasses import replace
from functools import partial
from typing import Any

from forge.config.schema import Config
from forge.data.chat_format import ChatFormat
from forge.data.columns import as_messages
from forge.data.image_cells import images_in, joined
from forge.data.messages import Messages, with_own_images
from forge.data.rows import Row
from forge.data.tokenizer import describe_tools
from forge.data.transcript import Transcript
from forge.environments import Reply, Step, ToolCall
from forge.environments.handlers import EnvironmentCode, Failure
from forge.errors import InputError
from forge.observability import Reduce, notice, record_metric
from forge.rl.types import Completion, Episode
from forge.rollouts.tasks import Generate, Outcome, Task, episodes_in_flight
from forge.workers import Lease, WorkerLost, WorkerPool

MAX_CALLS_A_TURN = 16


class _Failed(Exception):
    """The environment has failed, and its episode with it."""


def _read(said: Any) -> Messages:
    """An environment's or a tool's messages, with their images. One that cannot be used fails the episode."""
    try:
        messages = with_own_images(said)
        for image in images_in(messages):
            image.checked_size()
    except InputError as error:
        raise _Failed(str(error)) from None
    return messages


class Turns:
    def __init__(self, config: Config, chat: ChatFormat, cores: int) -> None:
        self.config, self.chat, settings = config, chat, config.environment
        self.code = EnvironmentCode(settings)
        self.tools = describe_tools(chat.tokenizer, settings, config.chat_template_kwargs, config.tool_parser)
        self.may_observe = self.code.may_observe
        limit = (settings.timeout_s, "environment.timeout_s")
        self.pool = WorkerPool(
            partial(EnvironmentCode, settings), settings.workers or cores, *limit, not settings.workers
        )
        self._told: set[str] = set()

    async def start(self) -> None:
        await self.pool.start()
        if self.config.environment.fn and not self.code.is_async:
            await self.pool.reserve(episodes_in_flight(self.config))

    async def close(self) -> None:
        await self.pool.close()

    async def play(self, task: Task, generate: Generate, tries: int) -> Outcome:
        async with Lease(self.pool, self.code.is_async, tries) as lease:
            return await _Play(self, task, lease).outcome(generate)

    def tell_once(self, kind: str, text: str) -> None:
        if kind not in self._told:
            self._told.add(kind)
            notice(text)


class _Play:
    def __init__(self, turns: Turns, task: Task, lease: Lease) -> None:
        self._turns, self._config, self._task, self._lease = turns, turns.config, task, lease
        self._completions: list[Completion] = []
        self._messages: Messages = []
        self._reward, self._observed_tokens = 0.0, 0

    async def outcome(self, generate: Generate) -> Outcome:
        has_environment, fault, out_of_room = bool(self._config.environment.fn), None, False
        try:
            out_of_room = await self._converse(await self._begin() if has_environment else self._task.row, generate)
            if has_environment:
                await self._ask("get_reward")
        except _Failed as failure:
            fault = str(failure)
        finally:
            closing = asyncio.ensure_future(self._close())
            try:
                await asyncio.shield(closing)
            finally:  # Even a cancellation waits for it.
                await closing
        if not self._completions:
            self._completions += filter(None, [self._task.first])
            fault = fault or "its first observation leaves no room for an answer; raise max_res_tokens"
        record_metric("environment/avg_turns", len(self._completions))
        record_metric("environment/avg_observed_tokens", self._observed_tokens)
        episode = Episode.of(self._completions, self._reward if has_environment else None, self._messages)
        return Outcome(
            replace(episode, truncated=episode.truncated or out_of_room, environment_failed=bool(fault)), fault
        )

    async def _begin(self) -> Row:
        """The row, with the environment's first observation in its prompt. Text joins the user's last message."""
        await self._ask("open", self._task.values)
        row = self._task.row
        if not (self._turns.may_observe and (said := (await self._ask("reset", self._task.values)).say)):
            return row
        self._messages += (said := _read(said))
        *prompt, last = as_messages(row.prompt, None)
        if last["role"] == said[0]["role"] == "user":
            last, said = joined([last, said[0]]), said[1:]
        return replace(row, prompt=[*prompt, last, *said])

    async def _converse(self, row: Row, generate: Generate) -> bool:
        """Take turns until one side is done. Returns whether the episode ran out of tokens or turns before that."""
        config, task, transcript = self._config, self._task, Transcript(self._turns.chat)
        context = transcript.of_row(row, None, self._turns.tools)
        longest, unspent = min(task.prompt_tokens + config.max_res_tokens, task.max_tokens), config.max_res_tokens
        read, said = task.prompt_tokens, Messages()
        for number in range(config.environment.max_turns):
            if (room := min(longest - len(context.ids), unspent)) < 1:
                break
            self._messages += said
            self._observed_tokens += max(0, len(context.ids) - read)
            (completion,) = [task.first] if task.first and not number else await generate(context.ids, 1, room, ())
            turn = transcript.read(context, completion.token_ids)
            self._completions.append(replace(completion, reply=turn.reply))
            self._messages.append({"role": "assistant", "content": turn.reply.text})
            if completion.truncated:
                break
            is_last = number + 1 == config.environment.max_turns
            if (answer := await self._answer(turn.reply, is_last)) is None:
                return False
            if not is_last:
                context, said = transcript.follow(turn, answer), answer
            read, unspent = len(completion.sample), unspent - completion.sample.targets
        return True

    async def _answer(self, reply: Reply, is_last: bool) -> Messages | None:
        """What follows the model's turn, or None if the episode is over. The last turn's results would go unread."""
        if not reply.calls:
            said = (await self._ask("step", reply)).say if self._config.environment.fn else None
            return _read(said) if said else None
        results = []
        for index, call in enumerate(reply.calls[: MAX_CALLS_A_TURN + 1]):
            if is_last and call.name not in self._turns.code.methods:
                continue
            if (text := await self._run_tool(call, index)) is None:
                return None
            # JSON can spell half of a surrogate pair, which no tokenizer takes.
            name, content = (
                one.encode(errors="replace").decode() if isinstance(one, str) else one for one in (call.name, text)
            )
            results.append({"role": "tool", "tool_call_id": call.id, "name": name, "content": content})
        return _read(results)

    async def _run_tool(self, call: ToolCall, index: int) -> str | list[dict[str, Any]] | None:
        """A tool's error is the model's to read, as it is usually the model's mistake. None ends the episode."""
        code = self._turns.code
        if index == MAX_CALLS_A_TURN:
            result: Any = Failure(f"a turn may have {MAX_CALLS_A_TURN} calls, so this one and any later were not run")
        elif call.error:
            result = Failure(call.error)
        elif call.name in code.methods:
            result = await self._call("call_tool", call, self._lease.key, kind=call.name)
        else:
            try:
                result = await self._turns.pool.call("call_tool", call, kind=call.name, is_async=code.awaits(call.name))
            except WorkerLost as loss:
                result = Failure(str(loss))
        record_metric("environment/count_tool_calls", 1, Reduce.SUM)
        record_metric("environment/count_tool_errors", isinstance(result, Failure), Reduce.SUM)
        if isinstance(result, Failure):
            told = f"a tool call failed ({result.text[:200]}); the model reads such errors, and goes on"
            self._turns.tell_once("tool", told)
            return f"Error: {result.text}"
        self._reward += result.reward
        return result.say

    async def _ask(self, method: str, *arguments: Any) -> Step:
        if isinstance(step := await self._call(method, self._lease.key, *arguments), Failure):
            raise _Failed(step.text)
        self._reward += step.reward
        return step

    async def _call(self, method: str, *arguments: Any, kind: str | None = None) -> Step | Failure:
        """Call the live object. It outlives a call that is interrupted, but not its process."""
        try:
            return await self._lease.call(method, *arguments, kind=kind)
        except WorkerLost as loss:
            if self._lease.may_try_again(loss):
                raise
            if self._lease.is_open:
                return Failure(str(loss))
            raise _Failed(str(loss)) from None

    async def _close(self) -> None:
        try:
            result = await self._lease.stay("close", self._lease.key) if self._lease.is_open else None
        except WorkerLost as loss:
            result = Failure(str(loss))
        if isinstance(result, Failure):
            cause = result.text.splitlines()[-1]
            self._turns.tell_once("close", f"the environment's close failed ({cause}); its episode counts as usual")
