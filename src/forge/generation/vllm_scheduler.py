"""Runs in vLLM's core, where it holds each sample's log-probs until the sample ends.

vLLM sends three arrays with every token's, which takes its processes longer than a GPU takes to draw the token.
Here they travel once, as the text of the last output's `stop_reason`, which Forge has no other use for.
"""

import base64
from array import array
from collections import defaultdict
from copy import copy
from typing import Any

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
        for output in (output for message in by_client.values() for output in message.outputs):
            if drawn := output.new_token_ids:
                index = step.req_id_to_index[output.request_id]
                start = index if starts is None else starts[index]
                if ids[start : start + len(drawn)] != drawn:
                    raise RuntimeError("vLLM's log-probs are not those of the tokens that it drew")
                self._held[output.request_id].extend(logprobs[start : start + len(drawn)])
            if output.finished:
                output.stop_reason = base64.b64encode(self._held.pop(output.request_id, b"")).decode()
        return by_client


def holding_logprobs(arguments: dict[str, Any]) -> dict[str, Any]:
    """The engine's `arguments`, with this module's extension of the scheduler that they choose."""
    chosen = {_EXTENDED: name} if (name := arguments.get("scheduler_cls")) else {}
    additional = (arguments.get("additional_config") or {}) | chosen
    return arguments | {"scheduler_cls": f"{__name__}.scheduler", "additional_config": additional}


def scheduler(vllm_config: Any, **arguments: Any) -> Any:
    plain = copy(vllm_config.scheduler_config)
    plain.scheduler_cls = vllm_config.additional_config.get(_EXTENDED)
    return type("Scheduler", (_HoldsLogprobs, plain.get_scheduler_cls()), {})(vllm_config=vllm_config, **arguments)


def logprobs_of(completion: Any) -> tuple[float, ...]:
    logprobs = tuple(array("f", base64.b64decode(completion.stop_reason)))
    if len(logprobs) != len(completion.token_ids):
        raise RuntimeError(f"vLLM gave {len(logprobs)} log-probs for {len(completion.token_ids)} tokens")
    return logprobs
