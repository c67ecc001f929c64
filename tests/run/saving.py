"""A real trainer actor with its checkpoints. As a program, it saves to a disk that is too small."""

import asyncio
import json
import os
import shutil
import sys
from contextlib import asynccontextmanager, suppress
from pathlib import Path

from forge import Provisioner
from forge.actors.trainer import TrainerActor
from forge.config.loading import build, parse_override
from forge.config.model import ModelSpec
from forge.config.schema import Config
from forge.run.checkpoints import Checkpoints
from forge.weights.channel import ChannelSpec


@asynccontextmanager
async def trainer_actor(config, ranks):
    async with Provisioner() as provisioner, asyncio.timeout(300):
        spec = ModelSpec(config.model, config.model, max_tokens=64)
        options = TrainerActor.options(role="trainer", procs=ranks)
        yield await options.as_actor(config, spec, channel=ChannelSpec("shared_memory")), provisioner


def listing(run):
    return sorted(path.name for path in (run / "checkpoints").iterdir())


async def fill_the_disk(model, run):
    settings = (f"model={model}", "dataset.path=task:last_word", "rewards=[last_word]", "checkpoint.keep=1")
    config, warnings, seen = build(Config, [*map(parse_override, settings)]), [], {}

    def leave(free):
        with (run / "filler").open("ab", buffering=0) as file, suppress(OSError):
            file.write(bytes(shutil.disk_usage(run).free - free))

    async with trainer_actor(config, 1) as (trainer, _):
        checkpoints = Checkpoints(config, run, trainer, warnings.append)
        assert await checkpoints.save(0, [])
        await trainer.load_checkpoint.call(run / "checkpoints/step_0", 1, 0)

        leave(2 << 20)
        seen["foreseen"] = await checkpoints.save(1, []), listing(run), shutil.disk_usage(run).free
        (run / "filler").unlink()

        await checkpoints.begin(1, [], lambda: asyncio.sleep(0))
        leave(100 << 10)  # After the look at the free space, and before the ranks are asked to write.
        await checkpoints._settle()
        seen["midway"] = checkpoints.newest, listing(run), shutil.disk_usage(run).free
        (run / "filler").unlink()

        seen["restored"] = (await checkpoints.restore())[0]
        await trainer.load_checkpoint.call(run / "checkpoints/step_0", 1, 0)
        seen["with room"] = await checkpoints.save(1, []), listing(run)

        config.checkpoint.keep = 2
        await trainer.load_checkpoint.call(run / "checkpoints/step_1", 2, 0)
        assert await checkpoints.save(2, [])
        await trainer.load_checkpoint.call(run / "checkpoints/step_1", 3, 0)
        leave(4 << 20)
        shortfall = sum(path.stat().st_size for path in run.glob("checkpoints/step_1/*")) // 2
        os.truncate(run / "filler", (run / "filler").stat().st_size - shortfall)
        seen["with room for two"] = await checkpoints.save(3, []), listing(run)
    return seen | {"warnings": warnings}


if __name__ == "__main__":
    Path(sys.argv[3]).write_text(json.dumps(asyncio.run(fill_the_disk(sys.argv[1], Path(sys.argv[2])))))
