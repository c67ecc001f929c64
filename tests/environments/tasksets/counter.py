"""A verifiers environment with a tool server, whose state is each episode's own."""

import verifiers.v1 as vf

__all__ = ["Counting"]


class Total(vf.State):
    total: int = 0


class Counter(vf.Toolset[vf.SharedToolsetConfig, Total]):
    @vf.tool
    def add(self, amount: int) -> str:
        """Add to the total."""
        self.state.total += amount
        return f"total {self.state.total}"


class Count(vf.Task[vf.TaskData, Total]):
    @vf.reward
    async def total(self, trace):
        return trace.state.total


class Counting(vf.Taskset[Count]):
    def load(self):
        return [Count(vf.TaskData(prompt="Count."), self.config.task)]

    @classmethod
    def toolsets(cls, config):
        return [Counter(vf.SharedToolsetConfig())]


if __name__ == "__main__":
    Counter.run()
