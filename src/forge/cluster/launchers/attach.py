"""Hosts on which the user has started `forge worker`."""

from collections.abc import Mapping

from forge.cluster.launchers import MeshRequest
from forge.cluster.lease import split_address
from forge.config.schema import ProvisionerConfig
from forge.errors import InputError


class AttachLauncher:
    def __init__(self, config: ProvisionerConfig) -> None:
        self._workers: dict[str, list[str]] = {}
        for mesh, listed in config.workers.items():
            addresses = [split_address(str(one)) for one in (listed if isinstance(listed, list) else [listed])]
            if len(set(addresses)) < len(addresses):
                raise InputError(f"provisioner.workers.{mesh} lists a host twice")
            self._workers[mesh] = [f"{host}:{port}" for host, port in addresses]

    def check(self, sizes: Mapping[str, int]) -> None:
        for mesh, size in sizes.items():
            if (listed := len(self._workers.get(mesh, ()))) < size:
                raise InputError(
                    f"the mesh {mesh} needs {size} hosts, and provisioner.workers.{mesh} lists {listed}; "
                    "each replica takes hosts of its own unless replicas_per_host says otherwise"
                )

    async def start(self, request: MeshRequest) -> list[str]:
        listed = self._workers[request.name]
        if len(spare := [address for address in listed if address not in (request.held or ())]) < request.hosts:
            raise InputError(
                f"the mesh {request.name} needs another host, and provisioner.workers.{request.name} lists only "
                f"{len(listed)}; resume the run with more, or with a higher replicas_per_host"
            )
        # They go to the back, so that one that is lost or unfit does not stand before the others.
        chosen = spare[: request.hosts]
        listed.sort(key=chosen.__contains__)
        return chosen

    async def stop(self) -> None:
        """The workers stay, for the next run."""
