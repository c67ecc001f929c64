"""An episode as the chat messages that a judge or a reward model reads."""

from typing import Any

from forge.rewards.functions import Problem, Response
from forge.rewards.maths.answers import without_reasoning

Messages = list[dict[str, Any]]

_REASONING_KEYS = ("reasoning", "reasoning_content", "thinking")


def conversation(problem: Problem, response: Response, reasoning: bool) -> tuple[Messages, Messages]:
    """The prompt's messages, with the system prompt, and the turns after them, with or without their `reasoning`.

    Of an image only its mark stays.
    """
    asked = [{"role": "user", "content": problem.prompt}] if isinstance(problem.prompt, str) else list(problem.prompt)
    if problem.system and asked[0]["role"] != "system":
        asked.insert(0, {"role": "system", "content": problem.system})
    turns = list(response.messages or [{"role": "assistant", "content": response.text}])
    asked, turns = ([{k: v for k, v in one.items() if k != "images"} for one in own] for own in (asked, turns))
    start = asked.pop()["content"] if asked[-1]["role"] == turns[0]["role"] == "assistant" else ""
    if start:  # The policy has continued a started turn.
        turns[0] = turns[0] | {"content": start + (turns[0].get("content") or "")}
    if not reasoning:
        ends_with_response = turns[-1]["role"] == "assistant" and str(turns[-1].get("content")).endswith(response.text)
        turns = [_without_reasoning(turn) if turn["role"] == "assistant" else turn for turn in turns]
        # The run has read the last turn in the model's own format, and knows whether the prompt opened its reasoning.
        if response.answer is not None and ends_with_response:
            before = without_reasoning(start) if len(turns) == 1 else ""
            turns[-1] = turns[-1] | {"content": (before + response.answer).lstrip()}
    return asked, turns


def _without_reasoning(turn: dict[str, Any]) -> dict[str, Any]:
    kept = {name: value for name, value in turn.items() if name not in _REASONING_KEYS}
    if isinstance(text := turn.get("content"), str) and (answer := without_reasoning(text)) != text:
        kept["content"] = answer.lstrip()
    return kept
