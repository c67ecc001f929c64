"""Sends a data set's gold answers through the reward actor, in the forms that models write, with near misses.

    python benchmarks/gold_answers.py FILE...

Equal answers in a file are checked once. Each worked solution is checked too, as the target and as the response.
The exit status is 1 if any response gets the wrong score.
"""

import argparse
import asyncio
import re
import sys
from collections import Counter
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass, replace
from decimal import Decimal
from itertools import islice, starmap

from forge.actors.reward import Answers, RewardActor
from forge.config.schema import Config, DatasetConfig
from forge.controller import shutdown
from forge.controller.handles import Service
from forge.data.rows import Row, read_rows
from forge.errors import InputError
from forge.rewards.functions import Problem, Response
from forge.rewards.grader import Score


@dataclass(frozen=True)
class Case:
    form: str
    response: str
    score: int
    truncated: bool = False


def marked(answer: str) -> dict[str, str]:
    return {
        "boxed": rf"After 2 steps we get $\boxed{{{answer}}}$.",
        "tagged": f"<think>It takes 2 steps.</think>\n<answer>{answer}</answer>",
        "####": f"It takes 2 steps.\n#### {answer}",
        "last, in $...$": f"After 2 steps we get ${answer}$.",
        "announced": f"It takes 2 steps. The answer is {answer}.",
        "alone": answer,
    }


def number_cases(value: Decimal) -> Iterator[Case]:
    def last(text: str) -> str:
        return f"She needs 2 steps, and so she ends up with {text} in all."

    plain, commas = f"{value:f}", f"{value:,f}"
    point = plain if "." in plain else f"{plain}."
    right = {
        "last number": last(plain),
        "commas": last(commas),
        "commas, boxed": rf"\boxed{{{commas.replace(',', '{,}')}}}",
        "currency": last(f"{'-' * (value < 0)}${abs(value):,f}"),
        "unit": f"#### {commas} square feet",
        "unit, boxed": rf"\boxed{{{plain} \text{{ cm}}^2}}",
        "bold, with zeros": last(f"**{point}00**"),
    }
    yield from (Case(form, response, 1) for form, response in right.items())
    misses = [("off by one", f"{value + 1:f}"), ("off by one", f"{value - 1:f}"), ("merely close", f"{point}00000001")]
    if value:
        misses += [("wrong sign", f"{-value:f}"), *(("shifted point", f"{value.scaleb(n):f}") for n in (1, -1))]
    for form, miss in misses:
        yield from (Case(form, response, 0) for response in (*list(marked(miss).values())[:3], last(miss)))
    other = f"{value + 1:f}"
    yield Case("right only earlier", f"At first she has {plain}. {last(other)}", 0)
    yield from (Case("hedged", last(text), 0) for text in (f"{other} or {plain}", f"{plain} or {other}"))


def changed(answer: str) -> str:
    """Another answer of the same shape."""
    # The exponent of a unit is no part of the value.
    if digits := list(re.finditer(r"\d+", re.sub(r"\\(?:text|mbox).*", "", answer))):
        return f"{answer[: digits[0].start()]}{int(digits[0][0]) + 1}{answer[digits[0].end() :]}"
    if choice := re.search(r"\(([A-E])\)", answer):
        return answer.replace(choice[0], "(B)" if choice[1] == "A" else "(A)")
    return r"\text{neither}" if answer.startswith(r"\text") else f"{answer} + 1"


def answer_cases(answer: str) -> Iterator[Case]:
    yield from (Case(form, response, 1) for form, response in marked(answer).items())
    if (value := as_number(answer)) is not None:
        other = f"{value + 1:f}"
        yield from number_cases(value)
    else:
        other = changed(answer)
        yield from (Case("one part changed", response, 0) for response in marked(other).values())
    yield Case("right only earlier", rf"I get \boxed{{{answer}}}. Checking it again gives \boxed{{{other}}}.", 0)
    yield Case("marked, then more", rf"It is \boxed{{{answer}}}. Wait, he also has ${other}$ hats.", 1)
    yield Case("only after the mark", rf"It is \boxed{{{other}}}. Wait, he also has ${answer}$ hats.", 0)
    yield Case("truncated after the box", rf"It is \boxed{{{answer}}}. To check it, take 2", 1, truncated=True)
    for cut in (f"So far we have ${answer}$, and the total is", f"#### {answer}", rf"It is \boxed{{{answer}"):
        yield Case("truncated before the end", cut, 0, truncated=True)
    for first, second in ((answer, other), (other, answer)):
        yield Case("hedged", rf"It is $\boxed{{{first}}}$ or $\boxed{{{second}}}$.", 0)
        yield Case("hedged", f"<answer>{first}</answer>\n<answer>{second}</answer>", 0)


def as_number(answer: str) -> Decimal | None:
    return Decimal(answer.replace(",", "")) if re.fullmatch(r"-?(\d{1,3}(,\d{3})+|\d*)\.?\d*(?<=\d)", answer) else None


def worked_solution(row: Row) -> str | None:
    extra = row.columns.get("extra_info")
    values = [*row.columns.values(), *(extra.values() if isinstance(extra, dict) else ())]
    return next((v for v in values if isinstance(v, str) and v != row.prompt and re.search(r"####|\\boxed", v)), None)


def file_cases(path: str) -> Iterator[tuple[Row, list[Case]]]:
    answers, rows = set(), 0
    for row in read_rows(DatasetConfig(path=path)):
        rows += 1
        answer = str(row.target).rpartition("####")[2].strip()
        if r"\boxed" in answer:
            raise InputError(f"{row.source}: this check needs a column with the bare answer")
        if answer not in answers:
            answers.add(answer)
            yield row, list(answer_cases(answer))
        if solution := worked_solution(row):
            yield replace(row, target=answer), [Case("solution as response", solution, 1)]
            yield replace(row, target=solution), [Case("solution as target", marked(answer)["boxed"], 1)]
    numbers = sum(as_number(answer) is not None for answer in answers)
    print(f"{path}: {rows} rows, {len(answers)} distinct answers, of which {numbers} are plain numbers")


async def scored(service: Service, path: str) -> AsyncIterator[tuple[Row, list[Case], list[Score]]]:
    async def score(row: Row, cases: list[Case]) -> tuple[Row, list[Case], list[Score]]:
        responses = [Response(case.response, truncated=case.truncated) for case in cases]
        verdicts, _ = await service.verdicts.route(Answers(Problem(row.prompt, row.target, row.columns), (), responses))
        return row, cases, (await service.held_out_scores.route(verdicts))[0]

    waiting = file_cases(path)
    while some := list(islice(waiting, 64)):
        for result in await asyncio.gather(*starmap(score, some)):
            yield result


async def check(paths: list[str], workers: int) -> int:
    """Returns how many responses got the wrong score."""
    # A failure must not pass for a score of 0.
    service = await RewardActor.options().as_service(Config(rewards=[{"fn": "math", "on_failure": -1}]), workers)
    wrong = 0
    try:
        for path in paths:
            sent, passed = Counter(), Counter()
            async for row, cases, scores in scored(service, path):
                for case, given in zip(cases, scores, strict=True):
                    sent[case.score, case.form] += 1
                    passed[case.score, case.form] += given.total == case.score
                    if given.total != case.score:
                        print(f"{row.source}: {case.form}: {case.response[-120:]!r} scored {given.total}")
            for score in (1, 0):
                forms = [key for key in sent if key[0] == score]
                print(f"  must score {score}: {sum(map(passed.get, forms))} of {sum(map(sent.get, forms))}")
                for key in forms:
                    print(f"    {key[1]:<26}{passed[key]:>6} of {sent[key]}")
            wrong += sent.total() - passed.total()
    finally:
        await shutdown()
    return wrong


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("files", nargs="+", metavar="FILE")
    parser.add_argument("--workers", type=int, default=1)
    arguments = parser.parse_args()
    try:
        wrong = asyncio.run(check(arguments.files, arguments.workers))
    except InputError as error:
        parser.error(str(error))
    print(f"{wrong} responses got the wrong score")
    sys.exit(bool(wrong))


if __name__ == "__main__":
    main()
