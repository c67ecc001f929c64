"""What a run's folder says of its settings, devices and metrics. A folder may lack any of them."""

from bisect import bisect_left
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import Any

from forge.observability.report.sampling import finite
from forge.observability.run_files import Row

TURN_SECONDS = "environment_perf/turn/total_duration_avg_s"
CALL_SECONDS = "policy_perf/generate/total_duration_avg_s"


@dataclass(frozen=True)
class RunFacts:
    config: Row = field(default_factory=dict)
    placement: Row = field(default_factory=dict)
    curves: Row = field(default_factory=dict)
    first_step: int = 0
    """The metrics of earlier steps are left out."""

    def since(self, step: int) -> "RunFacts":
        return replace(self, first_step=step)

    def setting(self, key: str) -> Any:
        """The config's value, which may be `auto`; or None."""
        value: Any = self.config
        for name in key.split("."):
            value = value.get(name) if isinstance(value, dict) else None
        return value

    def number(self, key: str) -> float:
        """The config's value, or 0 if it is no number."""
        return finite(self.setting(key)) or 0

    def chosen(self, key: str) -> Any:
        """The value that the run used for a key that may be `auto`."""
        return self.placement.get("chosen", {}).get(key, self.setting(key))

    def values(self, metric: str) -> list[float]:
        start = bisect_left(self.curves.get("steps", ()), self.first_step)
        values = self.curves.get("metrics", {}).get(metric, ())[start:]
        return [value for value in map(finite, values) if value is not None]

    def mean(self, metric: str) -> float:
        """The metric's mean over the steps, or 0 if it has no value."""
        return fmean(self.values(metric) or [0])

    @property
    def is_multi_turn(self) -> bool:
        keys = ("agent", "rollout", "environment.fn", "environment.tools")
        return any(map(self.setting, keys)) or bool(self.values(TURN_SECONDS))

    @property
    def has_reference(self) -> bool:
        """With LoRA the trainer is its own reference, and the role does not run."""
        return bool(self.number("loss.beta")) and not self.number("trainer.lora.rank")

    def environment_share(self) -> float:
        """The share of an episode's time that goes to its environment, whose turns alternate with the policy's."""
        turn, call = self.mean(TURN_SECONDS), self.mean(CALL_SECONDS)
        return turn / (turn + call) if turn + call else 0.5

    def hosts(self, role: str) -> dict[str, Row]:
        """The `cores` and `gpus` of each of the role's hosts."""
        return {one["host"]: self.placement["hosts"][one["host"]] for one in self._allocations(role)}

    def devices(self, role: str) -> set[tuple[str, str | None]]:
        """Each is a host with one of its GPUs, or with None for its CPUs."""
        return {(one["host"], gpu) for one in self._allocations(role) for gpu in one["gpus"] or [None]}

    def has_gpus(self, role: str) -> bool:
        return any(gpu is not None for _, gpu in self.devices(role))

    def idle_gpus(self, role: str) -> int:
        """The fewest GPUs that no role uses on one of this role's hosts."""
        used = {device for other in self.placement.get("roles", ()) for device in self.devices(other)}
        idle = (sum((name, gpu) not in used for gpu in host["gpus"]) for name, host in self.hosts(role).items())
        return min(idle, default=0)

    def _allocations(self, role: str) -> list[Row]:
        return self.placement.get("roles", {}).get(role, [])
