"""An OpenAI-compatible server on loopback, whose replies a test chooses."""

import re
from contextlib import asynccontextmanager

from aiohttp import web


def completion(text, finish_reason="stop"):
    return web.json_response({"choices": [{"message": {"content": text}, "finish_reason": finish_reason}]})


def verdict(question, score):
    """The last line of the question, with a score in it."""
    return question.splitlines()[-1].removesuffix("N") + str(score)


def response_in(question):
    return re.findall(r"(?s)<assistant-(\w+)>\n(.*?)\n</assistant-\1>", question)[-1][1]


@asynccontextmanager
async def serving(answer):
    """Gives the base URL and the requests so far. `answer` gets the question, and returns text or a reply."""
    requests = []

    async def handle(request):
        requests.append((request, body := await request.json()))
        reply = await answer(body["messages"][0]["content"])
        return completion(reply) if isinstance(reply, str) else reply

    app = web.Application()
    app.router.add_post("/v1/chat/completions", handle)
    await (runner := web.AppRunner(app, handler_cancellation=True)).setup()
    try:
        await web.TCPSite(runner, "127.0.0.1", 0, backlog=512).start()
        yield f"http://127.0.0.1:{runner.addresses[0][1]}/v1", requests
    finally:
        await runner.cleanup()
