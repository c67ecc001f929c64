"""The policy actor's peer: vLLM alone samples a workload's steps, with no seeds, log-probs or actors."""

import json
import random
import sys
import time
from pathlib import Path

from vllm import LLM, SamplingParams

from benchmarks.workloads import GROUP_SIZE, VLLM_ARGUMENTS, WORKLOADS
from forge.config.schema import PolicyConfig
from forge.generation.vllm_engine import device_defaults


def main(name: str, where: str, steps: str, engine_args: str = "{}") -> None:
    folder, work = Path(where), WORKLOADS[name]
    settings = {"max_num_seqs": PolicyConfig().max_batch_size, **device_defaults(1, True, {}), **VLLM_ARGUMENTS}
    settings |= json.loads(engine_args)
    length = work.prompt_tokens + work.response_tokens
    llm = LLM(str(folder / "model"), dtype=work.dtype, skip_tokenizer_init=True, max_model_len=length, **settings)
    sampling = SamplingParams(n=GROUP_SIZE, max_tokens=work.response_tokens, ignore_eos=True, detokenize=False)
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
