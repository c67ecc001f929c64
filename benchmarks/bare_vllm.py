"""The policy actor's peer: vLLM alone samples a workload's steps, with no seeds, log-probs or actors."""

import json
import random
import sys
import time
from pathlib import Path

from vllm import LLM, SamplingParams

from benchmarks.workloads import GROUP_SIZE, WORKLOADS
from forge.generation.spec import USUAL_BATCH_SIZE, EngineSpec
from forge.generation.vllm.arguments import device_defaults


def main(name: str, where: str, steps: str, engine_args: str = "{}") -> None:
    folder, work = Path(where), WORKLOADS[name]
    settings = device_defaults(EngineSpec("vllm", compiled=True, separate_worker=True), USUAL_BATCH_SIZE)
    settings |= json.loads(engine_args)
    length = work.prompt_tokens + work.response_tokens
    llm = LLM(str(folder / "model"), dtype=work.dtype, skip_tokenizer_init=True, max_model_len=length, **settings)
    stopping = {"max_tokens": work.response_tokens, "ignore_eos": True, "stop_token_ids": work.stop_ids}
    sampling = SamplingParams(n=GROUP_SIZE, detokenize=False, **stopping)
    for _ in range(int(steps)):
        prompts = [random.choices(range(work.shape.vocab_size), k=work.prompt_tokens) for _ in range(work.prompts)]
        began = time.perf_counter()
        results = llm.generate([{"prompt_token_ids": ids} for ids in prompts], sampling, use_tqdm=False)
        row = {"generating": time.perf_counter() - began}
        row["tokens"] = sum(len(output.token_ids) for result in results for output in result.outputs)
        with (folder / "vllm.jsonl").open("a") as file:
            print(json.dumps(row), file=file)


if __name__ == "__main__":
    main(*sys.argv[1:])
