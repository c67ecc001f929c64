"""The engine on vLLM's `AsyncLLM`. Its core and workers are child processes of the policy's."""

import asyncio
import base64
import dataclasses
import os
import pickle
import time
from collections.abc import Awaitable, Mapping
from itertools import count
from typing import Any, TypeVar

from pydantic import ValidationError
from vllm import AsyncEngineArgs, SamplingParams, envs
from vllm.platforms import current_platform
from vllm.sampling_params import RequestOutputKind
from vllm.usage.usage_lib import UsageContext
from vllm.v1.engine.async_llm import AsyncLLM

from forge.config.model import ModelSpec
from forge.errors import BrokenReplica, InputError, suggest
from forge.generation.engine import Request, require_recording, require_weights
from forge.generation.spec import EngineSpec
from forge.generation.vllm import LEAST_CACHE_BYTES
from forge.generation.vllm.adapter import ADAPTER, adapter_arguments
from forge.generation.vllm.routing import layers_with_experts, with_routing
from forge.generation.vllm.scheduler import STOP_STRINGS, holding_logprobs, logprobs_of
from forge.rl.types import Completion
from forge.weights.manifest import Manifest

T = TypeVar("T")
_LOOK_S = 0.5


class VllmEngine:
    def __init__(
        self, spec: ModelSpec, engine: EngineSpec, max_batch_size: int, engine_args: Mapping[str, Any]
    ) -> None:
        router_replay = engine.router_replay
        # A fork would copy Monarch's threads and locks in the middle of whatever they are doing.
        os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "spawn"
        if spec.dtype == "float32":  # Its attention then runs in Triton, which would round to TF32.
            os.environ.setdefault("TRITON_F32_DEFAULT", "ieee")
        self._recorded = layers_with_experts(spec) if router_replay else []
        arguments = {
            "model": spec.weights_folder,
            "dtype": spec.dtype,
            "load_format": "dummy",
            "skip_tokenizer_init": True,
            "generation_config": "vllm",
            "logprobs_mode": "processed_logprobs",
            "worker_extension_cls": "forge.generation.vllm.worker.WorkerExtension",
            "tensor_parallel_size": engine.tensor_parallel,
            "max_model_len": spec.max_tokens,
            "enable_prefix_caching": True,
            "enable_return_routed_experts": router_replay,
            "disable_log_stats": True,
            **(adapter_arguments(spec.synced_adapter) if spec.synced_adapter else {}),
            **device_defaults(engine, max_batch_size),
            **engine_args,
        }
        known = [field.name for field in dataclasses.fields(AsyncEngineArgs)]
        for key in arguments.keys() - known:
            raise InputError(f"unknown key policy.engine_args.{key}; {suggest(key, known)}")
        try:
            # With a server's limits a large GPU prefills 8,192 tokens a pass, and without them 2,048.
            self._llm = AsyncLLM.from_engine_args(
                AsyncEngineArgs(**holding_logprobs(arguments)), usage_context=UsageContext.OPENAI_API_SERVER
            )
        except ValidationError as error:
            raise InputError(_refusal(error, router_replay)) from None
        self._spec = spec
        self._version: int | None = None
        self._loads = 0
        self._paused = False
        self._ids = count()
        self._swapping = asyncio.Lock()
        # For each running request and each of its samples: every version, and the token from which it serves.
        self._versions: dict[str, list[list[tuple[int, int]]]] = {}

    def generate(self, request: Request) -> asyncio.Future[list[Completion]]:
        if not self._swapping.locked():
            require_weights(self._version)
        require_recording(request, bool(self._recorded))
        return asyncio.ensure_future(self._while_alive(self._generate(request)))

    async def _while_alive(self, work: Awaitable[T]) -> T:
        """vLLM's core and workers are processes of their own, so this one outlives them."""
        task = asyncio.ensure_future(work)
        try:
            # vLLM fails its requests when the core dies, but leaves other calls to it waiting for ever.
            while not (await asyncio.wait([task], timeout=_LOOK_S))[0]:
                if self._llm.errored:
                    raise self._llm.dead_error
            return task.result()
        except Exception as error:
            if self._llm.errored:
                raise BrokenReplica(f"vLLM's engine has died: {error}") from error
            raise
        finally:
            task.cancel()

    async def _generate(self, request: Request) -> list[Completion]:
        parameters = SamplingParams(
            n=request.samples if request.temperature else 1,  # vLLM refuses several greedy samples.
            max_tokens=request.max_tokens,
            seed=request.seed,
            temperature=request.temperature,
            top_p=request.top_p,
            top_k=request.top_k,
            ignore_eos=True,
            stop_token_ids=sorted(request.stop_ids),
            extra_args={
                STOP_STRINGS: [self._spec.tokenizer_folder, self._spec.trust_remote_code, *request.stop_strings]
            },
            logprobs=0,
            # With text or a message for every token, this process would be slower than the GPU.
            detokenize=False,
            output_kind=RequestOutputKind.FINAL_ONLY,
        )
        name = str(next(self._ids))
        async with self._swapping:
            version = require_weights(self._version)
            # No update clears the prefix cache, so each load gets its own part of it: a version may come twice.
            prompt = {"prompt_token_ids": list(request.prompt_ids), "cache_salt": f"load-{self._loads}"}
            adapter = ADAPTER if self._spec.synced_adapter else None
            outputs = await self._llm.add_request(name, prompt, parameters, lora_request=adapter)
            versions = self._versions[name] = [[(version, 0)] for _ in range(parameters.n)]
        try:
            result = await outputs.get()
        finally:
            del self._versions[name]
        completions = [_completion(request.prompt_ids, output, versions[output.index]) for output in result.outputs]
        if request.with_routing:
            reported = [output.routed_experts for output in result.outputs]
            completions = with_routing(completions, reported, len(request.prompt_ids), self._recorded)
        return completions * (request.samples // len(completions))

    async def load_weights(self, manifest: Manifest) -> float:
        return await self._while_alive(self._load_weights(manifest))

    async def _load_weights(self, manifest: Manifest) -> float:
        # vLLM's RPC carries only plain data.
        message = base64.b64encode(pickle.dumps((self._spec, manifest))).decode()
        # Checked before the pause, so a version that is refused leaves the last one serving.
        checking = await self._llm.collective_rpc("check_forge_weights", args=(message,))
        async with self._swapping:
            began = time.perf_counter()
            await self._pause()
            # Should the load fail half-way, decoding stays paused until one succeeds.
            self._version = None
            await self._llm.collective_rpc("load_forge_weights")
            self._version = manifest.version
            self._loads += 1
            await self._mark_running(manifest.version)
            await self._resume()
            return time.perf_counter() - began + max(checking)

    async def set_paused(self, paused: bool) -> None:
        self._paused = paused
        async with self._swapping:
            await self._while_alive(self._pause() if self._paused else self._resume())

    async def _pause(self) -> None:
        # Not `pause_generation`, which sleeps for 20 ms; `_mark_running` waits for what that is meant to.
        await self._llm.engine_core.pause_scheduler_async(mode="keep", clear_cache=False)

    async def _resume(self) -> None:
        if self._version is not None and not self._paused:
            await self._llm.resume_generation()

    async def _mark_running(self, version: int) -> None:
        """Note where each running sample passes to `version`. vLLM 0.26 has no public way to ask."""
        # The old weights' last tokens came before the pause's reply, but may still wait in the client's queue.
        while not self._llm.engine_core.outputs_queue.empty():
            await asyncio.sleep(0.001)
        # The client takes the last message a chunk at a time, and yields in between.
        for _ in range(2 + len(self._llm.output_processor.request_states) // envs.VLLM_V1_OUTPUT_PROC_CHUNK_SIZE):
            await asyncio.sleep(0)
        for state in self._llm.output_processor.request_states.values():
            name = (state.parent_req or state).external_req_id
            if name in self._versions:
                self._versions[name][state.request_index].append((version, state.detokenizer.num_output_tokens()))

    async def close(self) -> None:
        self._llm.shutdown(timeout=0)


def _refusal(error: ValidationError, router_replay: bool) -> str:
    causes = "; ".join(": ".join([*map(str, cause["loc"]), cause["msg"]]) for cause in error.errors())
    if router_replay and current_platform.is_cpu():
        causes += " (on a CPU, trainer.router_replay needs triton-cpu, or else policy.engine=torch)"
    return f"vLLM refuses its settings: {causes}"


def _completion(prompt_ids: tuple[int, ...], output: Any, versions: list[tuple[int, int]]) -> Completion:
    if output.finish_reason not in ("stop", "length"):
        raise RuntimeError(f"vLLM ended a request with the reason {output.finish_reason}")
    token_ids, logprobs = tuple(output.token_ids), logprobs_of(output)
    tags: list[int] = []
    for version, first in versions:
        tags[first:] = [version] * (len(token_ids) - first)
    return Completion.of(prompt_ids, token_ids, logprobs, tags, truncated=output.finish_reason == "length")


def device_defaults(engine: EngineSpec, max_batch_size: int) -> dict[str, Any]:
    defaults: dict[str, Any] = {"max_num_seqs": max_batch_size}
    cache = engine.cache_bytes or LEAST_CACHE_BYTES
    if current_platform.is_cpu():
        return defaults | {"enforce_eager": True, "kv_cache_memory_bytes": cache}
    defaults["compilation_config"] = {
        "mode": 3 if engine.compiled else 0,
        # Graphs for prefill would lengthen the start, and a group has one prefill for hundreds of decoding steps.
        "cudagraph_mode": "FULL_DECODE_ONLY",
        "max_cudagraph_capture_size": max(max_batch_size, 512),
    }
    if engine.separate_worker:
        defaults["distributed_executor_backend"] = "mp"
    if engine.gpu_sharers:
        # vLLM would size its cache by watching free memory, which the other roles change as they start.
        defaults["kv_cache_memory_bytes"] = cache
        defaults["gpu_memory_utilization"] = cache / current_platform.get_device_total_memory()
    return defaults
