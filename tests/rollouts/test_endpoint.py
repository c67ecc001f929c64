"""The endpoint as the official client sees it."""

import asyncio
import json
from contextlib import asynccontextmanager
from functools import wraps

import aiohttp
import openai
import psutil
import pytest

from forge.data.chat_format import ChatFormat
from forge.generation.engine import Request
from forge.rl import Episode
from forge.rollouts.chat_completions import Session
from forge.rollouts.endpoint import Endpoint
from tests import tiny
from tests.data.formats import CHATML, byte_tokenizer
from tests.rollouts.roles import Script

END = "<|im_end|>"
ASKED = [{"role": "user", "content": "Hi"}]
TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}]
CALL = '<tool_call>{"name":"add",  "arguments":{"a":1}}</tool_call>'


@asynccontextmanager
async def served(turns, *overrides, before=lambda: asyncio.sleep(0)):
    """A client of one episode, whose model says `turns`, and that episode's session."""
    engine = Script(tokenizer := byte_tokenizer(CHATML), turns)

    async def generate(ids, n, max_tokens, stop):
        await before()
        return await engine.generate(Request(tuple(ids), n, max_tokens, stop_strings=tuple(stop)))

    session = Session(tiny.config("max_res_tokens=200", *overrides), ChatFormat(tokenizer), 1000, generate, {})
    await (endpoint := Endpoint(1000)).start()
    try:
        with endpoint.serving(session) as key:
            session.engine, session.endpoint = engine, endpoint
            yield openai.AsyncOpenAI(base_url=endpoint.base_url, api_key=key, max_retries=0), session
    finally:
        await endpoint.close()


def synchronously(test):
    return wraps(test)(lambda **arguments: asyncio.run(test(**arguments)))


@synchronously
async def test_a_tool_conversation_continues_the_sampled_ids():
    async with served([f"<think>Hm.</think>{CALL}{END}", f"It is 2.{END}"]) as (client, session):
        first = await client.chat.completions.create(model="m", messages=ASKED, tools=TOOLS)
        (call,) = (message := first.choices[0].message).tool_calls
        assert (call.function.name, json.loads(call.function.arguments)) == ("add", {"a": 1})
        assert (message.content, message.reasoning_content, first.choices[0].finish_reason) == (
            None,
            "Hm.",
            "tool_calls",
        )
        messages = [
            *ASKED,
            message,
            {"role": "tool", "tool_call_id": call.id, "content": [{"type": "text", "text": "2"}]},
        ]
        second = await client.chat.completions.create(model="m", messages=messages, tools=TOOLS)
    assert (second.choices[0].message.content, second.choices[0].finish_reason) == ("It is 2.", "stop")
    assert [(one["role"], one["content"]) for one in session.messages] == [
        ("assistant", ""),
        ("tool", "2"),
        ("assistant", "It is 2."),
    ]
    episode = Episode.of(session.completions)
    assert episode.targets == first.usage.completion_tokens + second.usage.completion_tokens
    assert len(episode.samples[-1]) == second.usage.total_tokens


@synchronously
async def test_a_stream_has_what_a_whole_answer_has_for_each_of_n():
    async with served([f"One.{CALL}{END}", "Two, and on" * 9] * 2) as (client, session):
        options = {"model": "m", "messages": ASKED, "tools": TOOLS, "n": 2, "max_tokens": 80}
        whole = await client.chat.completions.create(**options)
        async with client.chat.completions.stream(**options, stream_options={"include_usage": True}) as stream:
            streamed = (await stream.until_done()).current_completion_snapshot
    for answer in (whole, streamed):
        found = [(c.message.content[:4], len(c.message.tool_calls or ()), c.finish_reason) for c in answer.choices]
        assert found == [("One.", 1, "tool_calls"), ("Two,", 0, "length")] and answer.usage == whole.usage
    assert len(Episode.of(session.completions).samples) == 4


@synchronously
async def test_a_stop_string_is_trained_but_not_returned_and_the_model_then_sees_what_was_returned():
    async with served(["Act: go\nSeen:", f"Done.{END}"]) as (client, session):
        answer = await client.chat.completions.create(model="m", messages=ASKED, stop="\nSeen:")
        assert answer.choices[0].message.content == "Act: go"
        await client.chat.completions.create(model="m", messages=[*ASKED, answer.choices[0].message, *ASKED])
    first, second = (session._chat.tokenizer.decode(one.token_ids) for one in Episode.of(session.completions).samples)
    assert session.engine.requests[0].stop_strings == ("\nSeen:",) and "Seen" in first and "Seen" not in second


@synchronously
async def test_a_malformed_call_goes_back_to_the_model_and_in_the_end_to_the_agent_as_text():
    broken = "<tool_call>{add}</tool_call>" + END
    async with served([broken, CALL + END, *[broken] * 3]) as (client, session):
        mended = await client.chat.completions.create(model="m", messages=ASKED, tools=TOOLS)
        assert mended.choices[0].message.tool_calls and "Error: " in session.messages[1]["content"]
        assert "Error: " in session._chat.tokenizer.decode(session.engine.requests[1].prompt_ids)
        given_up = await client.chat.completions.create(model="m", messages=ASKED, tools=TOOLS)
    assert "{add}" in given_up.choices[0].message.content and len(session.completions) == 5


@pytest.mark.parametrize(
    ("options", "status", "param", "code"),
    [
        ({"messages": [{"role": "user", "content": "x" * 1000}]}, 400, "messages", "context_length_exceeded"),
        ({"messages": [{"role": "user", "content": "x" * 2_000_000}]}, 413, None, "request_too_large"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}]}, 400, "messages", None),
        ({"messages": []}, 400, "messages", None),
        ({"n": 101}, 400, None, "max_calls_exceeded"),
        ({"n": 0}, 400, "n", None),
        ({"stop": [""]}, 400, "stop", None),
        ({"tools": [{"type": "web_search"}]}, 400, "tools", None),
        ({"response_format": {"type": "json_object"}}, 400, "response_format", None),
        ({"extra_body": {"guided_choice": ["a"]}}, 400, "guided_choice", None),
    ],
)
@synchronously
async def test_what_cannot_be_served_is_refused_in_openai_s_form(options, status, param, code):
    async with served([]) as (client, session):
        with pytest.raises(openai.APIStatusError) as refusal:
            await client.chat.completions.create(**{"model": "m", "messages": ASKED} | options)
    assert (refusal.value.status_code, refusal.value.param, refusal.value.code) == (status, param, code)
    assert refusal.value.type == "invalid_request_error" and not session.engine.requests


@synchronously
async def test_it_listens_on_loopback_and_knows_only_the_keys_of_episodes_under_way():
    async with served(lambda _: END) as (client, session):
        port = client.base_url.port
        assert {one.laddr.ip for one in psutil.Process().net_connections() if one.laddr.port == port} == {"127.0.0.1"}
        with session.endpoint.serving(session) as finished:
            assert [one.id async for one in client.with_options(api_key=finished).models.list()] == ["policy"]
        for key in (finished, "guess"):
            with pytest.raises(openai.AuthenticationError):
                await client.with_options(api_key=key).chat.completions.create(model="m", messages=ASKED)
        with pytest.raises(openai.NotFoundError, match="/v1/chat/completions"):
            await client.responses.create(model="m", input="Hi")
        async with aiohttp.ClientSession(headers=client.auth_headers) as http:
            for body in ("{", '{"messages": [{"role": "user", "content": "\\ud800"}]}', "[]"):
                assert (await http.post(f"{client.base_url}chat/completions", data=body)).status == 400
    assert not session.completions


@synchronously
async def test_a_call_that_its_client_gives_up_on_is_not_recorded():
    async with served(lambda _: END, before=(release := asyncio.Event()).wait) as (client, session):
        with pytest.raises(openai.APITimeoutError):
            await client.chat.completions.create(model="m", messages=ASKED, timeout=0.5)
        while session.waiting:
            await asyncio.sleep(0.01)
        release.set()
        await client.chat.completions.create(model="m", messages=ASKED)
    assert len(session.completions) == 1
