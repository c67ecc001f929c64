"""A single-turn verifiers environment. `fault` makes it go wrong."""

import asyncio
from itertools import count

import verifiers.v1 as vf

__all__ = ["Sums"]


class SumData(vf.TaskData):
    answer: int
    fault: str = ""


class Sum(vf.Task[SumData]):
    @vf.reward(weight=2)
    async def right(self, trace):
        if self.data.fault == "raise":
            raise KeyError("no grader")
        if self.data.fault == "hang":
            await asyncio.Future()
        return float(trace.last_reply == str(self.data.answer))

    @vf.reward(weight=0.5)
    async def even_words(self, trace):
        return sum(word[-1] in "02468" for word in trace.last_reply.split())

    @vf.metric
    async def characters(self, trace):
        return len(trace.last_reply)


class SumsConfig(vf.TasksetConfig):
    split: str = "train"
    fault: str = ""
    image: str | None = None


class Sums(vf.Taskset[Sum, SumsConfig]):
    INFINITE = True

    def load(self):
        own = {"system_prompt": "w5", "fault": self.config.fault, "image": self.config.image}
        for n in count(7 if self.config.split == "train" else 20):
            yield Sum(SumData(prompt=f"w{n} w{n}", answer=2 * n, **own), self.config.task)
