"""Runs in vLLM's core, where it orders samples by step, holds their log-probs, and ends them at a stop string.

vLLM sends three arrays with every token's log-prob, which takes its processes longer than a GPU takes to draw the
token. Here they travel once, as the text of the last output's `stop_reason`, which Forge has no other use for.
vLLM's own stop strings end a sample outside the core, so that its last output would never come.
"""

import base64
from array import array
from collections import defaultdict
from copy import copy
from operator import attrgetter
from typing import Any

from vllm.v1.request import RequestStatus

from forge.generation.engine import stop_strings_for

STOP_STRINGS = "forge_stop_strings"
"""The key in a request's `extra_args` that holds the tokenizer's folder, `trust_remote_code`, then the strings."""
_EXTENDED = "forge_extends_scheduler"


class _HoldsLogprobs:
    def __init__(self, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._held: defaultdict[str, array[float]] = defaultdict(lambda: array("f"))

    def update_from_output(self, scheduled: Any, step: Any) -> Any:
        lists, step.logprobs = step.logprobs, None
        by_client = super().update_from_output(scheduled, step)  # type: ignore[misc]
        # Each row starts with the token that was drawn. Only speculative decoding gives a sample several rows.
        ids, logprobs = (rows[:, 0].tolist() for rows in lists[:2]) if lists else ([], [])
        starts = lists.cu_num_generated_tokens if lists else None
        indices = {name: index for index, name in enumerate(step.req_ids)}
        for output in (output for message in by_client.values() for output in message.outputs):
            if drawn := output.new_token_ids:
                index = indices[output.request_id]
                start = index if starts is None else starts[index]
                if ids[start : start + len(drawn)] != drawn:
                    raise RuntimeError("vLLM's log-probs are not those of the tokens that it drew")
                self._held[output.request_id].extend(logprobs[start : start + len(drawn)])
            if output.finished:
                output.stop_reason = base64.b64encode(self._held.pop(output.request_id, b"")).decode()
        return by_client


class _StopsAtStrings:
    def _update_request_with_output(self, request: Any, drawn: list[int], *args: Any, **kwargs: Any) -> Any:
        """This method is private in vLLM 0.26 to 0.36. Speculative decoding draws several tokens at once."""
        update = super()._update_request_with_output  # type: ignore[misc]
        folder, trust_remote_code, *strings = request.sampling_params.extra_args[STOP_STRINGS]
        if not (completes := stop_strings_for(folder, trust_remote_code, tuple(strings))):
            return update(request, drawn, *args, **kwargs)
        earlier = request.output_token_ids[-completes.window :]
        ends = (count for count in range(1, len(drawn) + 1) if completes(earlier + drawn[:count]))
        end = next(ends, None)
        kept, stopped = update(request, drawn[:end], *args, **kwargs)
        if len(kept) == end:
            request.status, stopped = RequestStatus.FINISHED_STOPPED, True
        return kept, stopped


class _ServesEarlierStepsFirst:
    """By the order of its queues: it admits from the front of one, and preempts from the end of the other.

    vLLM's own `priority` policy may preempt a request that it has scheduled in the same pass, when the prefix cache
    already lists blocks that the pass was to fill (0.26).
    """

    running: list[Any]
    waiting: Any
    _latest = 0

    def add_request(self, request: Any) -> None:
        super().add_request(request)  # type: ignore[misc]
        if request.priority < self._latest:
            later = [one for one in self.waiting if one.priority > request.priority]
            self.waiting.remove_requests(later)
            for one in later:
                self.waiting.add_request(one)
        self._latest = max(self._latest, request.priority)

    def schedule(self, *args: Any, **kwargs: Any) -> Any:
        self.running.sort(key=attrgetter("priority"))
        return super().schedule(*args, **kwargs)  # type: ignore[misc]


def holding_logprobs(arguments: dict[str, Any]) -> dict[str, Any]:
    """The engine's `arguments`, with this module's extension of the scheduler that they choose."""
    chosen = {_EXTENDED: name} if (name := arguments.get("scheduler_cls")) else {}
    additional = (arguments.get("additional_config") or {}) | chosen
    return arguments | {"scheduler_cls": f"{__name__}.scheduler", "additional_config": additional}


def scheduler(vllm_config: Any, **arguments: Any) -> Any:
    plain = copy(vllm_config.scheduler_config)
    plain.scheduler_cls = vllm_config.additional_config.get(_EXTENDED)
    bases = (_HoldsLogprobs, _StopsAtStrings, _ServesEarlierStepsFirst, plain.get_scheduler_cls())
    return type("Scheduler", bases, {})(vllm_config=vllm_config, **arguments)


def logprobs_of(completion: Any) -> tuple[float, ...]:
    logprobs = tuple(array("f", base64.b64decode(completion.stop_reason)))
    if len(logprobs) != len(completion.token_ids):
        raise RuntimeError(f"vLLM gave {len(logprobs)} log-probs for {len(completion.token_ids)} tokens")
    return logprobs
