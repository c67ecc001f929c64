"""Times attention over four groups that share their prompts, forward and backward, with Qwen3-1.7B's heads on a GPU.

    python -m benchmarks.attention

The trainer's way is timed with sinks too. On Hopper it is Forge's tree kernel, and on other GPUs torch's flash
attention over gathered keys. Flex attention is given the same spans as a block mask.
"""

from unittest.mock import patch

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from benchmarks import limits
from benchmarks.workloads import GROUP_SIZE, QWEN3_1_7B, WORKLOADS
from forge.models import attention
from forge.models.attention import Layer, PackedAttention
from forge.models.packing import MicroBatch

_CALLS, _GROUPS = 20, 4


def compare(prompt: int, response: int) -> None:
    batch, shape = MicroBatch(), QWEN3_1_7B
    for _ in range(_GROUPS):
        batch.add([0] * prompt, [[n] * response for n in range(GROUP_SIZE)])
    heads = shape.num_attention_heads, shape.num_key_value_heads, shape.num_key_value_heads
    inputs = [
        torch.randn(1, len(batch), count, shape.head_dim, device="cuda").bfloat16().transpose(1, 2).requires_grad_()
        for count in heads
    ]
    upstream = torch.randn_like(inputs[0].transpose(1, 2))
    span_of = torch.tensor([index for index, span in enumerate(batch.spans) for _ in span.tokens], device="cuda")

    def visible(_: Tensor, __: Tensor, query: Tensor, key: Tensor) -> Tensor:
        group = len(batch) // _GROUPS
        in_prompt = (key // group == query // group) & (key % group < prompt)
        return (key <= query) & (in_prompt | (span_of[key] == span_of[query]))

    mask = torch.compile(create_block_mask)(visible, None, None, len(batch), len(batch))
    packed, flex = PackedAttention(batch.spans, torch.device("cuda")), torch.compile(flex_attention, dynamic=False)
    sinks = torch.zeros(shape.num_attention_heads, device="cuda", requires_grad=True)

    def gathered() -> Tensor:
        with patch.object(attention, "has_tree_kernel", lambda _: False):
            return packed(*inputs, Layer(shape.head_dim**-0.5))

    ways = {
        "Forge": lambda: packed(*inputs, Layer(shape.head_dim**-0.5)),
        "sinks": lambda: packed(*inputs, Layer(shape.head_dim**-0.5, sinks=sinks)),
        "flash": gathered,
        "flex": lambda: flex(*inputs, block_mask=mask, enable_gqa=True).transpose(1, 2),
    }
    torch.testing.assert_close(ways["Forge"](), ways["flex"](), atol=0.03, rtol=0.03)
    flops = 12 * shape.num_attention_heads * shape.head_dim * batch.attended_pairs()
    for name, attend in ways.items():

        def passes(attend=attend) -> None:
            for _ in range(_CALLS):
                torch.autograd.grad(attend(), inputs, upstream)

        taken = limits.seconds(passes) / _CALLS
        label = f"{prompt} + {GROUP_SIZE} × {response}, {name}"
        print(f"{label:<24}{taken * 1e3:6.2f} ms {flops / taken / 1e12:5.0f} TFLOP/s")


if __name__ == "__main__":
    if not torch.cuda.is_available():
        raise SystemExit("error: there is no GPU")
    print(limits.device_name())
    for work in (WORKLOADS["gpu"], WORKLOADS["gpu-long"]):
        compare(work.prompt_tokens, work.response_tokens)
