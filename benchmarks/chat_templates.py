"""Checks prompts, masks and tool calls on real chat templates, against references that share no code with Forge.

    python -m benchmarks.chat_templates [FOLDER] [--only=qwen] [--tools] [--why]

FOLDER holds `.jinja` files. The default is the installed TRL's, where `x_training.jinja` marks the answers of
`x.jinja` with `{% generation %}`. Forge reads each conversation from a file, stored as a log would store it. Every
text in it is a sentinel, so the references need no knowledge of a template:

- A prompt's ids are those of `apply_chat_template`, and hold every sentinel but an earlier turn's reasoning.
- Each answer is learnt once, after exactly the ids of its prompt. What is learnt is what `apply_chat_template` writes
  next, has all of that turn's sentinels and no others, and ends with the token that ends the twin's marked span,
  or, with no twin that ends turns alike, the last control token of the turn.
- A refusal is true if `apply_chat_template` fails, loses a sentinel, or does not write the answer after its prompt.
- In a conversation with tools, the model says what the template writes for each turn. Forge must read that turn back,
  and each prompt's ids are those of `apply_chat_template`: in Forge's own `loop`, and for an `agent`. Where the turn is
  `respelt` in other tokens, they are kept exactly if the next prompt has its text. `--tools` checks only this.

It exits with 1 if a result is wrong or a refusal untrue.
"""

import argparse
import json
import logging
import os
import re
import sys
import tempfile
from collections import Counter
from contextlib import suppress
from importlib.util import find_spec
from itertools import groupby, product
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast
from transformers.utils import get_json_schema

from forge.config.schema import DatasetConfig, EnvironmentConfig
from forge.data.chat_format import ChatFormat
from forge.data.conversations import read_conversations
from forge.data.masking import Masker
from forge.data.prompts import PromptSet
from forge.data.rows import Row
from forge.data.tokenizer import describe_tools
from forge.data.transcript import Transcript
from forge.errors import InputError

SENTINEL = re.compile(r"[A-Z]+\d7Z")
CONTROL_TOKEN = re.compile(r"<[|｜][^<>\s]+>|<\w+[|｜]>|<(?:start|end)_of_\w+>|</?s>|</assistant>|\[/?[A-Z_]{4,}\]")
LIMIT = 100_000


def turn(role, number, **fields):
    return {"role": role, "content": f"{role.upper()}{number}7Z"} | fields


def thinking(number):
    return turn("assistant", number, reasoning_content=f"THOUGHT{number}7Z")


SCHEMA = {"type": "object", "properties": {"city": {"type": "string", "description": "A city."}}, "required": ["city"]}
TOOL = {"type": "function", "function": {"name": "weather", "description": "SCHEMA17Z", "parameters": SCHEMA}}
CALL = {"id": "call00001", "type": "function", "function": {"name": "weather", "arguments": {"city": "ARGUMENT17Z"}}}
CALLING = [
    turn("user", 1),
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    turn("tool", 1, name="weather", tool_call_id="call00001"),
    turn("assistant", 2),
]
SINGLE = [turn("user", 1), turn("assistant", 1)]
CONVERSATIONS = {
    "single": SINGLE,
    "multi": [*SINGLE, turn("user", 2), turn("assistant", 2)],
    "system": [turn("system", 1), *SINGLE],
    "reasoning": [turn("user", 1), thinking(1), turn("user", 2), thinking(2)],
    "inline": [turn("user", 1), turn("assistant", 1, content="<think>\nINLINE17Z\n</think>\n\nASSISTANT17Z")],
    "calls": CALLING,
    "tools": CALLING,
}
# Only `tools` comes with the tool's schema. `started` ends with the start of an answer, and `templated` is stored as
# the text that the template wrote.
PROMPTS = {name: turns[:-1] for name, turns in CONVERSATIONS.items() if name != "inline"}
PROMPTS |= {"started": SINGLE, "templated": SINGLE[:1]}
WAYS = ("loop", "agent", "respelt")
ARGUMENTS = (
    {"city": "ARGUMENT17Z", "code": "007", "days": 3, "metric": True, "extra": {"hours": [6, 1.5]}},
    {"city": "ARGUMENT27Z", "code": "true", "days": -1, "metric": False, "extra": {}},
)


def forecast(city: str, code: str, days: int, metric: bool, extra: dict):
    """SCHEMA17Z

    Args:
        city: A city.
        code: Its postal code.
        days: How many days.
        metric: Whether to use metric units.
        extra: Anything else.
    """


def make_tokenizer(template):
    """A token for every byte, and one for each control token that the template writes."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({letter: index for index, letter in enumerate(alphabet)}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<|bos|>", eos_token="<|eos|>", chat_template=template
    )
    written = "".join(render(tokenizer, turns, {}) or "" for turns in CONVERSATIONS.values())
    tokenizer.add_tokens(sorted(set(CONTROL_TOKEN.findall(written))), special_tokens=True)
    return tokenizer


def render(tokenizer, turns, variables, **options):
    """By transformers, from the form of the messages that gives most sentinels. None if the template takes no form."""
    results = []
    for parts, json_text in product((False, True), repeat=2):
        messages = json.loads(json.dumps(turns))
        for message in messages:
            if "reasoning_content" in message:
                message["thinking"] = message["reasoning"] = message["reasoning_content"]
            if parts:
                message["content"] = [{"type": "text", "text": message["content"]}]
            for call in message.get("tool_calls", []) if json_text else []:
                call["function"]["arguments"] = json.dumps(call["function"]["arguments"])
        with suppress(Exception):
            text = tokenizer.apply_chat_template(messages, tokenize=False, **variables, **options)
            if "{'city" not in text and "{'type" not in text:  # Python's notation is no form that a template takes.
                results.append(text)
    return max(results, key=lambda text: len(sentinels(text)), default=None)


def sentinels(value):
    return set(SENTINEL.findall(value if isinstance(value, str) else json.dumps(value)))


def is_whole(text, turns, variables):
    needed = {word for word in sentinels([turns, variables]) if not word.startswith("THOUGHT")}
    return text is not None and needed <= sentinels(text)


def as_logged(turns):
    """With arguments as JSON text, null for no content, and reasoning under another of its names."""
    logged = json.loads(json.dumps(turns).replace("reasoning_content", "reasoning"))
    for message in logged:
        message["content"] = message["content"] or None
        for call in message.setdefault("tool_calls", []):
            call["function"]["arguments"] = json.dumps(call["function"]["arguments"])
    return logged


def saved(folder, record, variables):
    own = dict(variables)
    record |= {"tools": json.dumps(own.pop("tools", [])), "chat_template_kwargs": own}
    (folder / "rows.jsonl").write_text(json.dumps(record))
    return DatasetConfig(str(folder / "rows.jsonl"))


def check_prompt(tokenizer, name, variables, folder):
    turns = PROMPTS[name]
    ending = "continue_final_message" if name == "started" else "add_generation_prompt"
    text = render(tokenizer, turns, variables, **{ending: True})
    record = {"prompt": text if name == "templated" and text else as_logged(turns), "answer": "42"}
    try:
        _, ids = PromptSet(saved(folder, record, variables), tokenizer, LIMIT, 0).at(0)
    except InputError as error:
        return "WRONG" if is_whole(text, turns, variables) else "refused", str(error)
    right = is_whole(text, turns, variables) and list(ids) == tokenizer.encode(text, add_special_tokens=False)
    return "ok" if right else "WRONG", f"{tokenizer.decode(ids)!r} for {text!r}"


def twins_end(tokenizer, twin, turns, variables, original):
    """The control tokens that end the twin's last marked span. None if the twin ends its turns with other tokens."""
    marked = re.sub(r"\{%(-?)\s*endgeneration\s*(-?)%\}", r"{{\1 '⟧' \2}}\g<0>", twin or "")
    if twin and "⟧" in (text := render(tokenizer, turns, variables, chat_template=marked) or ""):
        ends = last_tokens(text[: text.rindex("⟧")])
        return ends if ends == last_tokens(original)[: len(ends)] else None
    return None


def last_tokens(text):
    return CONTROL_TOKEN.findall(SENTINEL.split(text)[-1])


def check_mask(tokenizer, twin, name, variables, folder):
    turns = CONVERSATIONS[name]
    answers = [index for index, message in enumerate(turns) if message["role"] == "assistant"]
    prompts = [render(tokenizer, turns[:index], variables, add_generation_prompt=True) for index in answers]
    texts = [render(tokenizer, turns[: index + 1], variables) for index in answers]
    possible = all(
        is_whole(prompt, turns[:index], variables)
        and (text or "").startswith(prompt)
        and sentinels(text[len(prompt) :]) == sentinels(turns[index])
        for index, prompt, text in zip(answers, prompts, texts, strict=True)
    )
    try:
        conversations = list(read_conversations(saved(folder, {"messages": as_logged(turns)}, variables)))
        (examples,) = Masker(tokenizer, LIMIT).encode(conversations)
    except InputError as error:
        return "WRONG" if possible else "refused", str(error)
    spans = []
    for example in examples:
        ids, start = example.token_ids.tolist(), 0
        for learnt, run in groupby(example.loss_mask):
            stop = start + len(list(run))
            spans += [(ids[:start], ids[start:stop])] * bool(learnt)
            start = stop
    if not possible or len(spans) != len(answers):
        return "WRONG", f"learnt {[tokenizer.decode(span) for _, span in spans]}"
    for (context, span), index, prompt, text in zip(spans, answers, prompts, texts, strict=True):
        said, end = tokenizer.decode(span), tokenizer.decode(span[-1:])
        written = text[len(prompt) :]
        if written.startswith(said):
            ends = twins_end(tokenizer, twin, turns[: index + 1], variables, text) or last_tokens(written)
            # Phi's writes an eos token after the turn's end, but only when the text stops there.
            rest = ends[ends.index(end) + 1 :] if end in ends else None
            ends_well = rest in ([], [tokenizer.eos_token])
        else:  # GLM's writes no end: the model opens the next message.
            follower = turns[index + 1] if index + 1 < len(turns) else turn("user", 9)
            later = render(tokenizer, [*turns[: index + 1], follower], variables)
            after = later.rpartition(SENTINEL.findall(written)[-1])[2]
            ends_well = said == written + end and [end] == CONTROL_TOKEN.findall(after)[:1]
        if context != tokenizer.encode(prompt, add_special_tokens=False):
            return "WRONG", f"the context is {tokenizer.decode(context)!r} for {prompt!r}"
        if not ends_well or sentinels(said) != sentinels(turns[index]):
            return "WRONG", f"learnt {said!r} of {written!r}"
    return "ok", ""


class ToolConversation:
    """Calls, their results, an answer and a further question, and the text that transformers makes of them."""

    def __init__(self, tokenizer, variables):
        self.tokenizer, self.variables, self.tools = tokenizer, variables, [get_json_schema(forecast)]
        self.instructions = ""
        self.lists_tools = "SCHEMA17Z" in self.written(SINGLE[:1])
        self.writes_calls = "ARGUMENT17Z" in self.written(self.turns(1)[:2])
        count = 2 if "ARGUMENT27Z" in self.written(self.turns(2)[:2]) or not self.writes_calls else 1
        self.messages = self.turns(count)

    def turns(self, count):
        functions = [{"name": "forecast", "arguments": arguments} for arguments in ARGUMENTS[:count]]
        calls = [{"id": f"call0000{n}", "type": "function", "function": one} for n, one in enumerate(functions)]
        results = [turn("tool", n, name="forecast", tool_call_id=call["id"]) for n, call in enumerate(calls)]
        return [
            turn("user", 1),
            turn("assistant", 1, content="", tool_calls=calls),
            *results,
            turn("assistant", 1),
            turn("user", 2),
        ]

    def written(self, turns, **options):
        tools = {} if self.instructions else {"tools": self.tools}
        return render(self.tokenizer, turns, self.variables | tools, **options) or ""

    def text(self, turns, **options):
        """With what the template has no place for as text, in the way of docs/chat_formats.md."""
        turns = [dict(message) for message in turns]
        for message in turns:
            if not self.writes_calls and (calls := message.pop("tool_calls", None)):
                message["content"] = "\n".join(f"<tool_call>{json.dumps(one['function'])}</tool_call>" for one in calls)
        first = [{"role": "system", "content": self.instructions}] * bool(self.instructions)
        if first and not is_whole(self.written(first + turns[:1]), first, {}):
            first, turns[0]["content"] = [], f"{self.instructions}\n\n{turns[0]['content']}"
        results = [message for message in turns if message["role"] == "tool"]
        if results and not is_whole(self.written(first + turns, **options), results, {}):
            tagged = "\n\n".join(f"<tool_response>\n{one['content']}\n</tool_response>" for one in results)
            turns[2 : 2 + len(results)] = [{"role": "user", "content": tagged}]
        return self.written(first + turns, **options)

    def sampled(self, index, prompt):
        """What the template writes for a turn, with reasoning if it has a place there, and then what comes next."""
        plain, thought = self.messages[index], f"THOUGHT{index}7Z"
        text = self.text([*self.messages[:index], plain | {"reasoning_content": thought}])
        opens = prompt.rstrip().endswith(("<think>", "<|channel>thought"))
        if thought in text and opens and not text.startswith(prompt):
            text = prompt + text[text.index(thought) :]
        if not (thought in text and text.startswith(prompt)):
            text = self.text(self.messages[: index + 1])
        # A generation prompt may end with what the turn lacks once it is history.
        last = SENTINEL.findall(prompt)[-1]
        tail, text = prompt.rpartition(last)[2], text.rpartition(last)[2]
        said = text[len(re.sub(r"<[^<>]*$", "", os.path.commonprefix([tail, text]))) :]  # noqa: RUF071
        if prompt.rstrip().endswith("<think>") and "</think>" not in said:
            said = f"{thought}</think>{said}"
        if thought in said:
            plain["reasoning_content"] = thought
        if not CONTROL_TOKEN.search(SENTINEL.split(said)[-1]):  # GLM's writes no end: the model opens the next message.
            later = self.text(self.messages[: index + 2]).rpartition(SENTINEL.findall(said)[-1])[2]
            said += "".join(CONTROL_TOKEN.findall(later)[:1])
        return said


def until_stop(chat, ids):
    """The ids that an engine would sample, or None if it would not stop."""
    for count in range(1, len(ids) + 1):
        if ids[count - 1] in chat.stop_ids or (
            chat.stop_strings and chat.tokenizer.decode(ids[:count]).endswith(chat.stop_strings)
        ):
            return ids[:count]
    return None


def check_tools(tokenizer, variables):
    """The verdict for each of `WAYS`."""
    try:
        tools = describe_tools(tokenizer, EnvironmentConfig(["benchmarks.chat_templates:forecast"]), variables)
    except InputError as error:
        # True only if the template writes calls, and not as the JSON that Forge has always read.
        own = ToolConversation(tokenizer, variables)
        text = own.written(own.messages[:2]).rpartition("USER17Z")[2]
        is_true = own.writes_calls and '"name": "forecast"' not in text
        return dict.fromkeys(WAYS, ("refused" if is_true else "WRONG", str(error)))
    chat, results = ChatFormat(tokenizer, variables, stop_ids=[tokenizer.eos_token_id]), {}
    for way in WAYS:
        try:
            fault = converse(ToolConversation(tokenizer, variables), chat, tools, way)
        except InputError as error:
            fault = str(error)
        results[way] = ("WRONG", fault) if fault else ("ok", "")
    return results


def converse(own, chat, tools, way):
    """What goes wrong in the conversation, if anything does."""
    tokenizer, transcript, messages = own.tokenizer, Transcript(chat), own.messages
    sent = messages[:1]
    row = Row(sent[0]["content"], None, {}, "")
    context = transcript.of_row(row, None, tools) if way == "loop" else transcript.prompt(sent, own.tools)
    if not own.lists_tools:
        found = re.search("You can call.*SCHEMA17Z.*end your turn.", tokenizer.decode(context.ids), re.DOTALL)
        own.instructions = found[0] if found else "SCHEMA17Z"
    earlier = [("", [])]
    for index, end in ((1, len(messages) - 2), (len(messages) - 2, len(messages)), (len(messages), None)):
        prompt = own.text(messages[:index], add_generation_prompt=True)
        before, ids = [one for one in earlier if prompt.startswith(one[0])][-1 if way == "respelt" else 0]
        ids = ids + tokenizer.encode(prompt[len(before) :], add_special_tokens=False)
        if list(context.ids) != ids or not is_whole(prompt, [messages[:index], own.tools], {}):
            text = tokenizer.decode(context.ids)
            start = max(0, len(os.path.commonprefix([text, prompt])) - 80)  # noqa: RUF071
            return f"the prompt has {text[start:]!r} for " + (
                "other tokens" if text == prompt else repr(prompt[start:])
            )
        if end is None:
            break
        said, meant = own.sampled(index, prompt), messages[index]
        pieces = re.split("(?<=7)(?=Z)", said) if way == "respelt" else [said]
        sampled = [token for piece in pieces for token in tokenizer.encode(piece, add_special_tokens=False)]
        if not (sampled := until_stop(chat, sampled)):
            return f"sampling would not stop in {said!r}"
        read = transcript.read(context, sampled)
        message = json.loads(json.dumps(read.message))
        calls = [{"name": call.name, "arguments": call.arguments} for call in read.reply.calls if not call.error]
        actual = [(message["content"] or "").strip(), message.get("reasoning_content"), calls]
        wanted = [
            meant["content"],
            meant.get("reasoning_content"),
            [one["function"] for one in meant.get("tool_calls", [])],
        ]
        if json.dumps(actual, sort_keys=True) != json.dumps(wanted, sort_keys=True):
            return f"{said!r} is read as {message}"
        following = messages[index + 1 : end]
        for call, stored, result in zip(read.reply.calls, meant.get("tool_calls", []), following, strict=False):
            stored["id"] = result["tool_call_id"] = call.id
        sent = [*sent, message, *({key: one[key] for key in one.keys() - {"name"}} for one in following)]
        context = transcript.follow(read, following) if way == "loop" else transcript.prompt(sent, own.tools)
        earlier.append((prompt + tokenizer.decode(sampled), ids + sampled))
    return None


def check_tool_calls(path):
    """Each way's worst verdict, with any switch for reasoning on and off."""
    tokenizer = make_tokenizer(template := path.read_text())
    tokenizer.add_tokens(["7Z"])  # So that there are two ways to spell a sentinel.
    switches = [{"enable_thinking": on} for on in (True, False)] if "enable_thinking" in template else [{}]
    results = [check_tools(tokenizer, variables) for variables in switches]
    order = ["WRONG", "refused", "ok"]
    return {f"tools {way}": min((one[way] for one in results), key=lambda one: order.index(one[0])) for way in WAYS}


def check_template(path, folder):
    """Each check's verdict and its detail. A switch for reasoning suits the answers, or for `single` is left unset."""
    template, twin_path = path.read_text(), path.with_stem(f"{path.stem}_training")
    tokenizer, twin = make_tokenizer(template), twin_path.read_text() if twin_path.exists() else None

    def variables(name):
        has_switch = "enable_thinking" in template and name != "single"
        switch = {"enable_thinking": name in ("reasoning", "inline")} if has_switch else {}
        return switch | ({"tools": [TOOL]} if name == "tools" else {})

    return {f"GRPO {name}": check_prompt(tokenizer, name, variables(name), folder) for name in PROMPTS} | {
        f"SFT {name}": check_mask(tokenizer, twin, name, variables(name), folder) for name in CONVERSATIONS
    }


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", nargs="?", type=Path)
    parser.add_argument("--only", default="", help="check the templates whose names match this regular expression")
    parser.add_argument("--tools", action="store_true", help="check only the conversation with tools")
    parser.add_argument("--why", action="store_true", help="print each refusal's message")
    arguments = parser.parse_args(argv)
    if not (arguments.folder or (trl := find_spec("trl"))):
        parser.error("name a folder of templates, or install trl")
    templates = arguments.folder or Path(trl.origin).with_name("chat_templates")
    paths = [path for path in sorted(templates.glob("*.jinja")) if not path.stem.endswith("_training")]
    if not (paths := [path for path in paths if re.search(arguments.only, path.stem)]):
        parser.error(f"{templates} has no such template")

    groups = {"tools": WAYS} if arguments.tools else {"GRPO": PROMPTS, "SFT": CONVERSATIONS, "tools": WAYS}
    print(f"{'':26}" + "".join(f"{group:{10 * len(names)}}" for group, names in groups.items()).rstrip())
    print(f"{'':26}" + "".join(f"{name:10}" for names in groups.values() for name in names).rstrip())
    totals, details = {}, []
    with tempfile.TemporaryDirectory() as folder:
        for path in paths:
            results = ({} if arguments.tools else check_template(path, Path(folder))) | check_tool_calls(path)
            print(f"{path.stem:26}" + "".join(f"{verdict:10}" for verdict, _ in results.values()).rstrip(), flush=True)
            for check, (verdict, detail) in results.items():
                totals.setdefault(check, Counter())[verdict] += 1
                if verdict == "WRONG" or (verdict == "refused" and arguments.why):
                    details.append(f"{path.stem}, {check}, {verdict}: {detail.replace(folder + '/', '')}")
    print(f"\n{len(paths)} templates")
    for verdict in ("ok", "refused", "WRONG"):
        print(f"{verdict:26}" + "".join(f"{counts[verdict]:<10}" for counts in totals.values()).rstrip())
    print("", *details, sep="\n")
    return int(any(counts["WRONG"] for counts in totals.values()))


if __name__ == "__main__":
    logging.getLogger("forge").setLevel(logging.ERROR)  # It warns of each template that takes no tools.
    sys.exit(main())
