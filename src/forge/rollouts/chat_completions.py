"""OpenAI's chat completions for one episode: what a request may ask for, and what is recorded of it."""

import json
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

from forge.config.schema import Config
from forge.data.chat_format import ChatFormat
from forge.data.messages import Message, Messages, with_own_images
from forge.data.transcript import Context, Transcript, Turn
from forge.errors import suggest
from forge.observability import Reduce, notice, record_metric
from forge.rl.types import Completion
from forge.rollouts.tasks import Generate

MAX_STOPS, MAX_STOP_CHARACTERS = 16, 256
RETRIES = 2
"""How often the model is shown the error of a malformed tool call, before its text goes to the agent as it is."""

_TYPES: dict[str, Any] = {
    "model": str,
    "messages": list,
    "tools": list,
    "tool_choice": str | dict,
    "parallel_tool_calls": bool,
    "n": int,
    "max_tokens": int,
    "max_completion_tokens": int,
    "stop": str | list,
    "stream": bool,
    "stream_options": dict,
    "chat_template_kwargs": dict,
    "reasoning_effort": str,
}
# With these, tokens would not come from the distribution that the trainer assumes; or a group's would all be alike.
_PENALTIES = ("frequency_penalty", "presence_penalty", "repetition_penalty")
_OVERRIDDEN = ("temperature", "top_p", "top_k", "min_p", "seed", "logit_bias", *_PENALTIES)
_ONLY_AS = {"response_format": {"type": "text"}, "logprobs": False, "top_logprobs": 0, "modalities": ["text"]}
_BOOKKEEPING = ("user", "metadata", "store", "service_tier", "safety_identifier", "prompt_cache_key")

_tell_once = cache(notice)


class ApiError(Exception):
    def __init__(self, message: str, status: int = 400, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.param, self.code = status, param, code


class Session:
    def __init__(
        self, config: Config, chat: ChatFormat, max_tokens: int, generate: Generate, variables: dict[str, Any]
    ) -> None:
        """`variables` are the row's, for the chat template. A request's own override them."""
        self._config, self._chat, self._generate, self._variables = config, chat, generate, variables
        self._transcript = Transcript(chat)
        self._asked_for = 0
        self._noted: dict[tuple[int, str], int] = {}
        self.max_tokens = max_tokens
        self.completions: list[Completion] = []
        """Those that the agent has been given, or the model has been told the errors of."""
        self.messages: Messages = []
        """All that followed the first prompt, each once."""
        self.waiting = 0
        """The number of calls that are with the policy."""
        self.ran_out = False
        """A call was refused for lack of tokens, or of calls."""

    async def complete(self, body: Any) -> dict[str, Any]:
        request = self._checked(body)
        stop, n, variables = request["stop"], request.get("n", 1), request["chat_template_kwargs"]
        asked = request.get("max_completion_tokens") or request.get("max_tokens")
        context = self._transcript.prompt(request["messages"], request.get("tools") or None, variables)
        prompt_tokens, said = len(context.ids), list(request["messages"])
        turns = await self._turns(context, n, asked, stop)
        may_call = request.get("tool_choice") != "none"
        for _ in range(RETRIES if n == 1 and may_call else 0):
            turn, completion = turns[0]
            if completion.truncated or not any(call.error for call in turn.reply.calls):
                break
            context = self._transcript.follow(turn, errors := _errors(turn))
            if self._lack(context.ids, 1):
                break
            record_metric("environment/count_tool_errors", 1, Reduce.SUM)
            self._note([*said, {"role": "assistant", "content": turn.reply.text}, *errors], len(said))
            turns = await self._turns(context, 1, asked, stop)

        choices = []
        for index, (turn, completion) in enumerate(turns):
            message = turn.message
            if (calls := message.get("tool_calls")) and not may_call:
                message = {key: value for key, value in message.items() if key != "tool_calls"}
                message["content"] = turn.reply.answer
            elif calls and request.get("parallel_tool_calls") is False:
                message = message | {"tool_calls": calls[:1]}
            record_metric("environment/count_tool_calls", len(message.get("tool_calls", ())), Reduce.SUM)
            self._note([*said, message], len(said))
            reason = "length" if completion.truncated else "tool_calls" if "tool_calls" in message else "stop"
            choices.append({"index": index, "message": message, "logprobs": None, "finish_reason": reason})
        sampled = sum(completion.sample.targets for _, completion in turns)
        return {
            "id": f"chatcmpl-{len(self.completions)}",
            "object": "chat.completion",
            "created": int(time.time()),
            "model": request.get("model", ""),
            "choices": choices,
            "usage": {
                "prompt_tokens": prompt_tokens,
                "completion_tokens": sampled,
                "total_tokens": prompt_tokens + sampled,
            },
        }

    async def sample(self, ids: Sequence[int], n: int, max_tokens: int | None, stop: Sequence[str]) -> list[Completion]:
        """Sample after these ids, and record the completions."""
        if error := self._lack(ids, n):
            self.ran_out = True
            raise error
        self._asked_for += n
        self.waiting += 1
        try:
            room = min(self.max_tokens - len(ids), self._config.max_res_tokens)
            completions = await self._generate(ids, n, min(room, max_tokens or room), stop)
        finally:
            self.waiting -= 1
        self.completions += completions
        return completions

    async def _turns(
        self, context: Context, n: int, max_tokens: int | None, stop: Sequence[str]
    ) -> list[tuple[Turn, Completion]]:
        completions = await self.sample(context.ids, n, max_tokens, stop)
        turns = [(self._transcript.read(context, one.token_ids, stop), one) for one in completions]
        self.completions[-n:] = [replace(one, reply=turn.reply) for turn, one in turns]
        return turns

    def _lack(self, ids: Sequence[int], n: int) -> ApiError | None:
        if len(ids) >= self.max_tokens:
            return ApiError(
                f"This model's maximum context length is {self.max_tokens} tokens, and the messages have {len(ids)}; "
                "shorten them, or raise max_req_tokens",
                param="messages",
                code="context_length_exceeded",
            )
        if self._asked_for + n > (most := self._config.agent_max_calls):
            return ApiError(f"an episode may have agent_max_calls={most} completions", code="max_calls_exceeded")
        return None

    def _note(self, conversation: Messages, asked: int) -> None:
        """Keep the messages that no earlier conversation had in the same place. The first `asked` were sent."""
        place, skipped = 0, 0 if self._noted else asked
        for index, message in enumerate(map(_for_people, conversation)):
            calls = [call.get("id") for call in message.get("tool_calls", ())]
            known, key = (
                len(self._noted),
                (place, repr((message["role"], message["content"].strip(), calls, message.get("images")))),
            )
            place = self._noted.setdefault(key, known + 1)
            if place > known and index >= skipped:
                self.messages.append(message)

    def _checked(self, body: Any) -> dict[str, Any]:
        if not isinstance(body, dict):
            raise ApiError("the request must be a JSON object")
        request = {name: value for name, value in body.items() if value is not None}
        for name, value in request.items():
            if name in _TYPES:
                if not isinstance(value, _TYPES[name]) or (_TYPES[name] is int and (value is True or value < 1)):
                    raise ApiError(f"{name} cannot be {value!r:.80}", param=name)
            elif name in _OVERRIDDEN:
                if value != getattr(self._config.policy.sampling_params, name, 0) and value != {}:
                    _tell_once(f"the agent's {name} is overridden, since training follows policy.sampling_params")
            elif name in _ONLY_AS:
                if value != _ONLY_AS[name]:
                    raise ApiError(f"{name} can only be {json.dumps(_ONLY_AS[name])} in training", param=name)
            elif name not in _BOOKKEEPING:
                raise ApiError(f"{name} is not supported; {suggest(name, _TYPES)}", param=name)
        if not request.get("messages") or not all(isinstance(one, dict) for one in request["messages"]):
            raise ApiError("messages must be a list of at least one message", param="messages")
        for tool in request.get("tools", ()):
            function = tool.get("function") if isinstance(tool, dict) else None
            if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
                raise ApiError(f"each tool must be a function with a name, and one is {tool!r:.80}", param="tools")
        if request.get("tool_choice", "auto") not in ("auto", "none"):
            _tell_once("the agent's tool_choice is taken as auto, since forced tokens would make the gradient wrong")
        stop = [stop] if isinstance(stop := request.get("stop", []), str) else stop
        if len(stop) > MAX_STOPS or not all(isinstance(s, str) and 0 < len(s) <= MAX_STOP_CHARACTERS for s in stop):
            raise ApiError(f"stop may be {MAX_STOPS} strings, of 1 to {MAX_STOP_CHARACTERS} characters", param="stop")
        variables = request.get("chat_template_kwargs", {})
        if "reasoning_effort" in request:
            if "reasoning_effort" in str(self._chat.tokenizer.chat_template):
                variables = {"reasoning_effort": request["reasoning_effort"]} | variables
            else:
                _tell_once("the agent's reasoning_effort has no effect, as the chat template never reads it")
        return request | {"stop": stop, "chat_template_kwargs": self._variables | variables}


def _errors(turn: Turn) -> Messages:
    unrun = "it was not run, as another call of this turn is malformed"
    return [
        {"role": "tool", "tool_call_id": call.id, "name": call.name, "content": f"Error: {call.error or unrun}"}
        for call in turn.reply.calls
    ]


def _for_people(message: Message) -> Message:
    """With text as its content, and without empty fields."""
    if isinstance(message.get("content"), list) or message.get("images"):
        (read,) = with_own_images([message])
        message = message | {"content": read["content"], "images": read.get("images")}
    return {key: value for key, value in message.items() if value} | {"content": str(message.get("content") or "")}


def as_events(completion: dict[str, Any], with_usage: bool) -> Iterator[str]:
    """A whole completion as a stream. Sampling has ended by then, as only a whole turn can be told into its parts."""
    head = {name: completion[name] for name in ("id", "created", "model")} | {"object": "chat.completion.chunk"}
    chunks = []
    for choice in completion["choices"]:
        message = choice["message"]
        deltas: list[dict[str, Any]] = [{"role": "assistant"}]
        deltas += [{name: message[name]} for name in ("reasoning_content", "content") if message.get(name) is not None]
        deltas += [{"tool_calls": [{"index": i, **call}]} for i, call in enumerate(message.get("tool_calls", ()))]
        for delta in (*deltas, {}):
            reason = None if delta else choice["finish_reason"]
            chunks.append(head | {"choices": [{"index": choice["index"], "delta": delta, "finish_reason": reason}]})
    chunks += [head | {"choices": [], "usage": completion["usage"]}] * with_usage
    return (f"data: {text}\n\n" for text in (*map(json.dumps, chunks), "[DONE]"))
