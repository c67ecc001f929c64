"""Times each way that weights move, beside its limit from the same run.

    python -m benchmarks.weight_sync [copies] [hops] [deltas]

With no argument it runs all three. `grpo_step` times a sync within a whole run.
"""

import asyncio
import copy
import sys
import tempfile
from pathlib import Path

import psutil
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, Qwen3Config

from benchmarks import limits
from benchmarks.shapes import MODELS
from benchmarks.weight_sync_hops import measure_hops, shards_of
from benchmarks.workloads import QWEN3_1_7B
from forge.config.model import ModelSpec, find_model
from forge.models.loading import load_model, weights_of
from forge.weights import open_channel
from forge.weights.buckets import Reader, place
from forge.weights.channel import ChannelSpec
from forge.weights.shared_memory import SharedMemoryChannel

QWEN3_32B = AutoConfig.for_model(**MODELS["Qwen3-32B"])
REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CPU_STATE_BYTES = 1.5e9


def show_rate(name: str, rate: float, limit_name: str, limit: float, target: float | None) -> None:
    verdict = f"  target {target:.0%}: {'met' if rate >= target * limit else 'MISSED'}" if target else ""
    print(f"  {name:<44}{rate / 1e9:6.2f} GB/s, {rate / limit:4.0%} of {limit_name}, {limit / 1e9:.2f}{verdict}")


def state_of(config: Qwen3Config, budget: float) -> tuple[dict[str, torch.Tensor], int]:
    """Weights in bfloat16 on this device, with as many of the model's layers as fit, and that number."""
    config = copy.deepcopy(config)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    while 2 * model.num_parameters() > budget:
        del model.model.layers[-1]
    shapes = {name: tensor.shape for name, tensor in weights_of(model).items()}
    state = {name: torch.ones(shape, dtype=torch.bfloat16, device=limits.device()) for name, shape in shapes.items()}
    return state, len(model.model.layers)


def copies() -> None:
    """From a trainer's weights to host memory, and from there to an engine's."""
    on_gpu = torch.cuda.is_available()
    plain = torch.ones(1 << 30, dtype=torch.uint8, device=limits.device())
    host = torch.ones(plain.shape, dtype=torch.uint8, pin_memory=on_gpu)
    limit_out = plain.nbytes / limits.seconds(lambda: host.copy_(plain, non_blocking=True), 5)
    limit_in = plain.nbytes / limits.seconds(lambda: plain.copy_(host, non_blocking=True), 5)
    if on_gpu:
        name, config, limit_name, target = "Qwen3-32B", QWEN3_32B, "a pinned copy", 0.7
        budget = min(0.95 * torch.cuda.mem_get_info()[0], 0.7 * psutil.virtual_memory().available)
    else:
        name, config, limit_name, target, budget = "Qwen3-1.7B", QWEN3_1_7B, "memcpy", 0.5, CPU_STATE_BYTES
    state, layers = state_of(config, budget)
    nbytes = sum(tensor.nbytes for tensor in state.values())
    print(f"Shared memory: {name}'s shape with {layers} of {config.num_hidden_layers} layers, {nbytes / 1e9:.1f} GB")

    channel, published = SharedMemoryChannel(on_gpu=False), []
    reader = Reader({key: tensor.shape for key, tensor in state.items()}, limits.device())

    def snapshot(source: dict[str, torch.Tensor]) -> None:
        asyncio.run(channel.release())
        published.append(asyncio.run(channel.publish(len(published), 0, shards_of(source))))

    def load() -> None:
        for key, blocks in reader.blocks(published[-1]).items():
            place(state[key], blocks)
        reader.finish(published[-1])

    out, back = limits.seconds(lambda: snapshot(state), 5), limits.seconds(load, 5)
    show_rate("snapshot", nbytes / out, limit_name, limit_out, target)
    if not on_gpu:
        masters = {key: tensor.float() for key, tensor in state.items()}
        show_rate(
            "snapshot, cast from float32",
            nbytes / limits.seconds(lambda: snapshot(masters), 5),
            limit_name,
            limit_out,
            target,
        )
    show_rate("load", nbytes / back, limit_name, limit_in, target)
    print(f"  {out + back:.2f} s in all")


def hops() -> None:
    nbytes, raw, times = asyncio.run(measure_hops())
    print(f"Between processes, checksums included: {nbytes / 1e9:.2f} GB")
    for name, seconds in times.items():
        show_rate(name, nbytes / seconds, "a raw RDMABuffer", nbytes / raw, 0.5 if "TorchStore" in name else None)


def deltas() -> None:
    """AdamW on real text. Masters start anywhere within their rounding, as after some hundred steps.

    Straight from a bfloat16 checkpoint they would all be far from a boundary, and hardly any would change.
    """
    folder = find_model(REAL_MODEL, with_weights=True)
    model = load_model(ModelSpec(folder, folder, "float32"), torch.float32).to(limits.device())
    torch.manual_seed(0)
    for parameter in model.parameters():
        spacing = 2.0 ** (parameter.data.frexp().exponent - 8)
        parameter.data += (torch.rand_like(parameter) - 0.5) * spacing * (parameter != 0)
    text = Path(__file__).parents[1].joinpath("docs/design.md").read_text()
    batches = (
        AutoTokenizer.from_pretrained(folder)(text, return_tensors="pt").input_ids.to(limits.device()).split(128, 1)
    )
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-6, weight_decay=0)

    async def train(via: ChannelSpec) -> list[int]:
        sender, receiver, sizes = open_channel(via), open_channel(via), []
        for step in range(6):
            if step:
                model(batches[step], labels=batches[step]).loss.backward()
                optimizer.step()
                optimizer.zero_grad()
            await sender.publish(step, 0, shards_of(weights_of(model)))
            manifest = await sender.send(via, step, step - 1 if step else None)
            await receiver.fetch(via, manifest)  # Its checksums show that nothing is lost.
            await sender.release(keep=step)
            sizes.append(manifest.nbytes)
        return sizes

    with tempfile.TemporaryDirectory() as name:
        whole, *sizes = asyncio.run(train(ChannelSpec("dcp", store_name="", folder=Path(name))))
    print(f"Deltas: {REAL_MODEL} in bfloat16, {whole / 1e6:.0f} MB, at learning rate 1e-6")
    shares = ", ".join(f"{size / whole:.1%}" for size in sizes)
    print(f"  {shares} of the bytes  target under 10%: {'met' if max(sizes) < 0.1 * whole else 'MISSED'}")


def main(names: list[str]) -> None:
    parts = {part.__name__: part for part in (copies, hops, deltas)}
    if unknown := set(names) - parts.keys():
        sys.exit(f"error: there is no part {min(unknown)}; choose from {', '.join(parts)}")
    print(limits.device_name())
    for name, part in parts.items():
        if name in names or not names:
            part()


if __name__ == "__main__":
    main(sys.argv[1:])
