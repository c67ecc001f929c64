"""An agent, an environment and a reward that use images."""

import io

import PIL.Image
from openai import AsyncOpenAI

from forge.environments import Step
from forge.images import data_url


def plain(colour):
    return PIL.Image.new("RGB", (32, 24), colour)


async def solve(base_url, api_key, model, messages):
    plain("red").save(file := io.BytesIO(), "PNG")
    later = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": data_url(file.getvalue())}}]}
    async with AsyncOpenAI(base_url=base_url, api_key=api_key) as client:
        first = (await client.chat.completions.create(model=model, messages=messages)).choices[0].message
        await client.chat.completions.create(model=model, messages=[*messages, first, later])
    return len(first.content) % 2


class Screen:
    def reset(self, shown=None):
        return [{"role": "user", "content": [{"type": "image", "image": shown or plain("red")}]}]

    def step(self, reply):
        return Step([{"role": "user", "content": "w9 <image>", "images": [plain("blue")]}])


def zoom():
    """Look closer."""
    return [plain("red"), "w9"]


def by_width(response, images=()):
    return len(response) % 2 + sum(image.open().width for image in images)
