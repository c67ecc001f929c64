"""The embedded engine: plain torch in the policy's own process, for machines without vLLM."""

import asyncio
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from forge.config.model import ModelSpec
from forge.errors import BrokenReplica
from forge.generation.embedded.decoders import Decoder, decoder_for
from forge.generation.embedded.sampling import Generation
from forge.generation.engine import Request, require_recording, require_weights, stop_strings_for
from forge.models.causal_lm import CausalLM
from forge.models.compiling import compile_model
from forge.models.loading import empty_model, load_model, rescaled, weights_of
from forge.models.lora import adapters_of, add_adapters
from forge.moe.replay import experts_modules, recording
from forge.rl.types import Completion
from forge.weights.buckets import Reader, place
from forge.weights.manifest import Manifest


class TorchEngine:
    """One thread runs the model, so a swap of weights falls between two steps by itself."""

    def __init__(
        self,
        spec: ModelSpec,
        max_batch_size: int,
        router_replay: bool = False,
        compiled: bool = False,
        max_cached_tokens: int | None = None,
    ) -> None:
        """`compiled` applies on a GPU, where a step is mostly small kernels."""
        device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        self.lm = CausalLM(_starting_model(spec, device).requires_grad_(False), spec=spec)
        self._spec = spec
        self._recorded = list(experts_modules(self.lm.model).values()) if router_replay else []
        self._weights = (adapters_of if spec.synced_adapter else weights_of)(self.lm.model)
        self._reader = Reader({name: tensor.shape for name, tensor in self._weights.items()}, device)
        self._limits = max_batch_size, max_cached_tokens
        self._version: int | None = None
        self._calibrated = False
        self._compiled = compiled and device.type == "cuda"
        self._decoder: Decoder | None = None
        self._thread = ThreadPoolExecutor(1, "forge-engine")
        self._arrived: list[Sequence[Generation]] = []
        self._open: dict[asyncio.Future[list[Completion]], Sequence[Generation]] = {}
        self._loop: asyncio.Task[None] | None = None
        self._unpaused = asyncio.Event()
        self._unpaused.set()

    def generate(self, request: Request) -> asyncio.Future[list[Completion]]:
        require_weights(self._version)
        require_recording(request, bool(self._recorded))
        future = asyncio.get_running_loop().create_future()
        stop_strings = stop_strings_for(self._spec.tokenizer_folder, self._spec.trust_remote_code, request.stop_strings)
        self._open[future] = [Generation(request, index, stop_strings) for index in range(request.samples)]
        self._arrived.append(self._open[future])
        if self._loop is None or self._loop.done():
            self._loop = asyncio.create_task(self._serve())
        return future

    async def _serve(self) -> None:
        waiting: deque[Sequence[Generation]] = deque()
        while self._open:
            await self._unpaused.wait()
            # Handed over only between steps, so requests that arrive together start together.
            if self._arrived:
                waiting = deque(sorted([*waiting, *self._arrived], key=lambda group: group[0].request.step))
                self._arrived.clear()
            try:
                await self._run(self._step, waiting)
            except Exception as error:
                # After an error on the device, every later call into CUDA fails too.
                self._fail(BrokenReplica(str(error)) if isinstance(error, torch.AcceleratorError) else error)
                return
            for future, samples in list(self._open.items()):
                if all(sample.finished for sample in samples):
                    del self._open[future]
                    if not future.done():
                        future.set_result([sample.completion() for sample in samples])

    def _fail(self, error: Exception) -> None:
        for future in self._open:
            if not future.done():
                future.set_exception(error)
        self._open.clear()
        self._arrived.clear()
        self._decoder = None

    def _step(self, waiting: deque[Sequence[Generation]]) -> None:
        if self._decoder is None:
            self._decoder = decoder_for(self.lm, *self._limits)
        with recording(self._recorded) as routed:
            self._decoder.step(waiting, require_weights(self._version), routed)

    async def set_paused(self, paused: bool) -> None:
        (self._unpaused.clear if paused else self._unpaused.set)()

    async def load_weights(self, manifest: Manifest) -> float:
        return await self._run(self._load, manifest)

    def _load(self, manifest: Manifest) -> float:
        began = time.perf_counter()
        blocks = self._reader.blocks(manifest)
        try:
            for name, tensor in self._weights.items():
                place(tensor, blocks[name])
            self._reader.finish(manifest)
        except BaseException:
            self._version = None  # Not sooner: requests arrive during a load.
            raise
        if not self._calibrated:
            self.lm.calibrate(self._spec.max_tokens)
            self._calibrated = True
            if self._compiled:
                compile_model(self.lm)
        if self.lm.vision:
            self.lm.vision.kept = {}
        self._version = manifest.version
        return time.perf_counter() - began

    async def _run(self, function: Callable[..., Any], *args: Any) -> Any:
        return await asyncio.get_running_loop().run_in_executor(self._thread, torch.no_grad()(function), *args)

    async def close(self) -> None:
        if self._loop:
            self._loop.cancel()
        self._fail(RuntimeError("the engine was closed"))
        self._thread.shutdown(wait=False)


def _starting_model(spec: ModelSpec, device: torch.device) -> Any:
    """The model at the start, which lacks the values that each version brings."""
    if not spec.synced_adapter:
        return rescaled(empty_model(spec, device))
    model = load_model(spec, dtype := getattr(torch, spec.dtype))
    add_adapters(model, spec.synced_adapter, dtype)
    return model.to(device)
