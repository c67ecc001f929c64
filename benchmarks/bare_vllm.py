"""The policy actor's peer: vLLM alone samples a workload's steps, with no seeds, log-probs or actors."""

import random
import time

from vllm import LLM, SamplingParams

from benchmarks.peer import add_row, wait_for_turn
from benchmarks.workloads import GROUP_SIZE, Workload
from forge.generation.spec import USUAL_BATCH_SIZE, EngineSpec
from forge.generation.vllm.arguments import device_defaults


def main() -> None:
    folder, steps, engine_args = wait_for_turn()
    work = Workload.read(folder)
    settings = device_defaults(EngineSpec("vllm", compiled=True, separate_worker=True), USUAL_BATCH_SIZE)
    settings |= engine_args
    length = work.prompt_tokens + work.response_tokens
    llm = LLM(str(folder / "model"), dtype=work.dtype, skip_tokenizer_init=True, max_model_len=length, **settings)
    stopping = {"max_tokens": work.response_tokens, "ignore_eos": True, "stop_token_ids": work.stop_ids}
    sampling = SamplingParams(n=GROUP_SIZE, detokenize=False, **stopping)
    vocabulary = work.sizes["vocab_size"]
    for _ in range(steps):
        prompts = [random.choices(range(vocabulary), k=work.prompt_tokens) for _ in range(work.prompts)]
        began = time.perf_counter()
        results = llm.generate([{"prompt_token_ids": ids} for ids in prompts], sampling, use_tqdm=False)
        row = {"generating": time.perf_counter() - began}
        row["tokens"] = sum(len(output.token_ids) for result in results for output in result.outputs)
        add_row(folder / "vllm.jsonl", row)


if __name__ == "__main__":
    main()
