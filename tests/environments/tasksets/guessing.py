"""A multi-turn verifiers environment, which opens the conversation and scores it at the end."""

from pathlib import Path

import verifiers.v1 as vf

__all__ = ["Game", "Numbers"]


class GameConfig(vf.EnvConfig):
    player: vf.AgentConfig = vf.AgentConfig(harness={"id": "null"}, max_turns=3)
    log: Path | None = None


class Game(vf.Env[GameConfig]):
    async def start(self):
        self._note("start")

    async def stop(self):
        self._note("stop")

    async def run(self, task, agents):
        async with agents.player.interaction(task) as player:
            turn = await player.turn("Guess.")
            while not turn.terminated and turn.last_reply != "5":
                turn = await player.turn("Higher.")

    async def finalize(self, task, episode):
        (trace,) = episode.traces
        trace.record_reward("found", float(trace.last_reply == "5") / trace.num_turns)

    def _note(self, event):
        with self.config.log.open("a") as file:
            print(event, file=file)


class Numbers(vf.Taskset[vf.Task]):
    def load(self):
        return [vf.Task(vf.TaskData(system_prompt=f"Game {number}."), self.config.task) for number in range(2)]
