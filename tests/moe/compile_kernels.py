"""Compiles each kernel for an H100, with the arguments that its launcher gives it. It needs no GPU."""

import subprocess
import tempfile
from collections import defaultdict
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from forge.generation.decode_attention import DecodeAttention
from forge.models.attention import Layer
from forge.models.logprob_kernel import logprobs_and_entropy
from forge.moe.kernels import barrier, rows, swiglu

triton.runtime.driver.set_active(
    SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", 90, 32),
    )
)
assembly, run = defaultdict(list), triton.JITFunction.run


def compile_only(kernel, *arguments, **options):
    compiled = run(kernel, *arguments, **options | {"warmup": True}).asm
    assembly[kernel.__name__].append(compiled["ptx"])
    with tempfile.NamedTemporaryFile(buffering=0) as file:
        file.write(compiled["cubin"])
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    assert " STACK:0 " in usage, f"{kernel.__name__} spills registers: {usage}"


triton.JITFunction.run = compile_only

tokens, weights = torch.zeros(33, 7168, dtype=torch.bfloat16), torch.zeros(33, 8)
shifts = torch.zeros(8, dtype=torch.long)
positions, by_row, _ = rows.sort_by_expert(weights.long(), weights, range(256, 512))
rows.spread(tokens, positions, tokens, shifts)
rows.spread_fp8(*rows.quantize(tokens), positions, tokens)
rows.gather(tokens, positions, tokens, by_row)
rows.gather(tokens, positions, tokens, shifts=shifts)
swiglu.WeightedSwiglu.apply(tokens[:, :1536].requires_grad_(), weights[:, 0]).sum().backward()
barrier.Barrier(torch.zeros(128, dtype=torch.uint8), shifts, 1, 600).meet(5)
cache, places = torch.zeros(9, 16, 8, 128, dtype=torch.bfloat16), torch.zeros(3, dtype=torch.long)
for heads, layer in ((16, Layer(0.1)), (64, Layer(0.1, 64, 30.0, torch.zeros(64)))):
    DecodeAttention(torch.zeros(4, 9, dtype=torch.int32), places)(cache.new_zeros(3, heads, 128), cache, cache, layer)
for dtype, vocabulary in ((torch.bfloat16, 151_936), (torch.float32, 49_152)):
    logprobs_and_entropy(torch.zeros(3, vocabulary, dtype=dtype, requires_grad=True), places)[0].sum().backward()

assert assembly.keys() == {
    "_attend_in_decode",
    "_find_prefixes",
    "_form_teams",
    "_divide",
    "_tally",
    "_place",
    "_spread",
    "_gather",
    "_quantize",
    "_forward",
    "_backward",
    "_meet",
    "_score",
    "_differentiate",
}
for name in ("_spread", "_gather", "_forward", "_backward", "_differentiate"):
    assert all("st.global.v4.b32" in ptx for ptx in assembly[name]), name
assert all("ld.global.v4.b32" in ptx for ptx in assembly["_gather"])
assert all(word in assembly["_meet"][0] for word in ("%globaltimer", ".sys", "release", "acquire"))
