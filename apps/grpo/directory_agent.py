"""An agent that answers questions from a staff directory. It knows only the OpenAI API, and nothing of Forge."""

import json
import re
from itertools import pairwise
from typing import Any

from openai import AsyncOpenAI

MAX_TURNS = 6
LOOK_UP: Any = {
    "type": "function",
    "function": {
        "name": "look_up",
        "description": "Find a person's manager and city.",
        "parameters": {"type": "object", "properties": {"name": {"type": "string"}}, "required": ["name"]},
    },
}


def _worked_example(names: list[str], cities: list[str]) -> list[dict[str, Any]]:
    messages: list[dict[str, Any]] = [{"role": "user", "content": f"Where does {names[0]}'s manager live?"}]
    for (name, manager), city in zip(pairwise(names), cities, strict=True):
        function = {"name": "look_up", "arguments": json.dumps({"name": name})}
        messages += [
            {"role": "assistant", "tool_calls": [{"id": name, "type": "function", "function": function}]},
            {"role": "tool", "tool_call_id": name, "content": json.dumps({"manager": manager, "city": city})},
        ]
    return [*messages, {"role": "assistant", "content": f"In {cities[-1]}."}]


# With one example the model makes a second call once in 200 tries, too seldom to learn it. No row has these names.
EXAMPLES = [
    *_worked_example(["Nora", "Alex", "Beth"], ["Lisbon", "Denver"]),
    *_worked_example(["Paul", "Rita", "Sam"], ["Milan", "Quito"]),
]


async def solve(base_url: str, api_key: str, model: str, prompt: str, target: str, staff: str) -> float:
    """1 if the final answer names the right city, and no other of the directory."""
    directory, messages = json.loads(staff), list[Any]([*EXAMPLES, {"role": "user", "content": prompt}])
    async with AsyncOpenAI(base_url=base_url, api_key=api_key) as client:
        for _ in range(MAX_TURNS):
            completion = await client.chat.completions.create(
                model=model, messages=messages, tools=[LOOK_UP], max_completion_tokens=48
            )
            message: Any = completion.choices[0].message
            if not message.tool_calls:
                named = set(re.findall(r"\w+", message.content)) & {entry["city"] for entry in directory.values()}
                return float(named == {target})
            messages.append(message)
            for call in message.tool_calls:
                entry = directory.get(str(json.loads(call.function.arguments).get("name")), "There is no such person.")
                messages.append({"role": "tool", "tool_call_id": call.id, "content": json.dumps(entry)})
    return 0.0
