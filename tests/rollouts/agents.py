"""Agents as users have them, which know nothing of Forge. Some write down the messages that they send."""

import json
import os
import time
from pathlib import Path

import openai

from tests.environments.samples import look_up

TOOLS = [{"type": "function", "function": {"name": "look_up", "parameters": {"type": "object"}}}]


def _worth(text):
    return sum(word[-1] in "02468" for word in text.split()) / 4


async def summarises(base_url, api_key, model, prompt, log):
    """After two turns it has its context summarised, and goes on from the better of two summaries."""
    client = openai.AsyncOpenAI(base_url=base_url, api_key=api_key)

    async def ask(messages, **options):
        with Path(log).open("a") as file:
            print(json.dumps(messages), file=file)
        answer = await client.chat.completions.create(
            model=model, messages=messages, max_tokens=5, temperature=0, seed=1, **options
        )
        return [choice.message.content for choice in answer.choices]

    messages = [{"role": "user", "content": prompt}]
    for follow_up in ("w30", "w31"):
        messages += [{"role": "assistant", "content": (await ask(messages))[0]}, {"role": "user", "content": follow_up}]
    summary = max(await ask([{"role": "system", "content": "w40"}, *messages], n=2), key=_worth)
    messages = [{"role": "user", "content": f"w41 {summary}"}]
    messages += [{"role": "assistant", "content": (await ask(messages))[0]}, {"role": "user", "content": "w42"}]
    return _worth((await ask(messages))[0]) + _worth(summary)


def streams_and_calls_tools(base_url, api_key, model, messages):
    client = openai.OpenAI(base_url=base_url, api_key=api_key)
    for _ in range(3):
        with client.chat.completions.stream(model=model, messages=messages, tools=TOOLS, max_tokens=12) as stream:
            message = stream.until_done().current_completion_snapshot.choices[0].message
        messages.append(message.model_dump(exclude_none=True))
        for call in message.tool_calls or ():
            result = look_up(**json.loads(call.function.arguments))
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
        messages += [{"role": "user", "content": "w9"}] * (not message.tool_calls)
    return _worth(message.content or "")


async def on_pydantic_ai(base_url, api_key, model, prompt):
    from pydantic_ai import Agent
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    provider = OpenAIProvider(base_url=base_url, api_key=api_key)
    agent = Agent(OpenAIChatModel(model, provider=provider), instructions="w40", tools=[look_up], retries=20)
    return _worth((await agent.run(prompt)).output)


async def misbehaves(base_url, api_key, prompt):
    if prompt == "raises at once":
        raise KeyError(prompt)
    if prompt == "never calls":
        return 1
    client = openai.AsyncOpenAI(base_url=base_url, api_key=api_key)
    await client.chat.completions.create(model="", messages=[{"role": "user", "content": prompt}])
    match prompt:
        case "raises":
            raise KeyError(prompt)
        case "hangs":
            time.sleep(600)
        case "crashes":
            os.abort()
        case "exits":
            raise SystemExit
        case "overflows":
            await client.chat.completions.create(model="", messages=[{"role": "user", "content": "x" * 5000}])
    return {"answers": "Paris", "abstains": None}.get(prompt, 1)


def has_its_own_client(prompt):
    return 1


def each_token(group):
    return [[1] * episode.targets for episode in group.episodes]
