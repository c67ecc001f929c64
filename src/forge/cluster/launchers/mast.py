"""Hosts from a TorchX scheduler, which is how MAST is reached: one app for each mesh."""

import asyncio
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib.util import find_spec
from typing import Any, TypeVar

from forge.cluster.launchers import MeshRequest, ended_early, wait_for_workers
from forge.config.schema import MastConfig, ProvisionerConfig
from forge.errors import InputError, suggest

T = TypeVar("T")


class MastLauncher:
    def __init__(self, config: ProvisionerConfig) -> None:
        if not find_spec("torchx"):
            raise InputError("provisioner.launcher=mast needs TorchX; install it with `pip install 'forge-rl[mast]'`")
        self._config = config.mast
        self._resource = _resource(config.mast)
        # TorchX blocks, and on the main thread its local scheduler takes over SIGINT and SIGTERM. With one thread,
        # `stop` also comes after a submission that is under way, and so knows of its app.
        self._thread = ThreadPoolExecutor(1, "torchx")
        self._runner = self._thread.submit(_runner, config.mast).result()
        self._apps: dict[str, MeshRequest] = {}

    def check(self, sizes: Mapping[str, int]) -> None:
        """Only the scheduler knows what it can provide."""

    async def start(self, request: MeshRequest) -> list[str]:
        app = await self._call(self._submit, request)
        return await wait_for_workers(request, partial(self._call, self._look, app))

    async def stop(self) -> None:
        await asyncio.shield(self._call(self._cancel_all))

    async def _call(self, function: Callable[..., T], *arguments: Any) -> T:
        return await asyncio.wrap_future(self._thread.submit(function, *arguments))

    def _submit(self, request: MeshRequest) -> str:
        from torchx.specs import AppDef, Role

        program, *arguments = request.worker_command()
        role = Role(
            name=request.name,
            image=self._config.image,
            entrypoint=program,
            args=[argument.replace("$", "$$") for argument in arguments],  # TorchX fills in macros.
            num_replicas=request.hosts,
            resource=self._resource,
        )
        scheduler = self._config.scheduler
        try:
            app = self._runner.run(AppDef(f"forge-{request.name}", [role]), scheduler, self._config.scheduler_args)
        except Exception as error:  # Each scheduler has its own kinds.
            raise InputError(f"the scheduler {scheduler} refused the mesh {request.name}: {error}") from error
        self._apps[app] = request
        return app

    def _look(self, app: str) -> str:
        try:
            status = self._runner.status(app)
        except Exception as error:
            return f"still waiting for {app}, though its scheduler does not answer: {error}"
        if status is None or status.is_terminal():
            raise ended_early(self._apps[app], app, status.state.name if status else "FORGOTTEN", self._output(app))
        reason = f" ({status.msg})" if status.msg not in ("", "<NONE>") else ""
        return f"{app} is {status.state.name.lower()}{reason}; waiting for its workers"

    def _output(self, app: str) -> str:
        from torchx.schedulers.api import Stream

        request = self._apps[app]
        try:
            logs = [self._runner.log_lines(app, request.name, k, streams=Stream.STDERR) for k in range(request.hosts)]
            return "\n".join(line.rstrip("\n") for log in logs for line in log)
        except Exception as error:
            return f"(the scheduler cannot show it: {error})"

    def _cancel_all(self) -> None:
        while self._apps:
            app, request = self._apps.popitem()
            try:
                self._runner.cancel(app)
            except Exception as error:
                request.say(f"warning: {app} may still be running ({error}); run `torchx cancel {app}`")
        self._runner.close()


def _resource(config: MastConfig) -> Any:
    from torchx.specs import resource

    if config.named_resource and (config.cpus, config.gpus, config.memory_mb) != (None, None, None):
        raise InputError("provisioner.mast.named_resource decides cpus, gpus and memory_mb; set it or them")
    try:
        return resource(config.cpus, config.gpus, config.memory_mb, config.named_resource)
    except KeyError as error:
        raise InputError(f"provisioner.mast.named_resource: {error.args[0]}") from None


def _runner(config: MastConfig) -> Any:
    """TorchX's client, once the scheduler is known to be there and to take these arguments."""
    from torchx.runner import get_runner
    from torchx.specs import InvalidRunConfigException

    runner, where = get_runner(), f"provisioner.mast.scheduler={config.scheduler}"
    if config.scheduler not in (known := runner.scheduler_backends()):
        raise InputError(
            f"{where} is not among TorchX's schedulers here ({', '.join(sorted(known))}); "
            "MAST's is not public, and comes with Meta's own build of TorchX"
        )
    try:
        options = runner.scheduler_run_opts(config.scheduler)
    except ImportError as error:
        raise InputError(f"{where} cannot be loaded: {error}") from None
    names = [name for name, _ in options]
    for name in config.scheduler_args:
        if name not in names:  # TorchX would ignore it.
            raise InputError(f"provisioner.mast.scheduler_args.{name} is not known; {suggest(name, names)}")
    try:
        options.resolve(config.scheduler_args)
    except InvalidRunConfigException as error:
        raise InputError(f"provisioner.mast.scheduler_args: {error}") from None
    return runner
