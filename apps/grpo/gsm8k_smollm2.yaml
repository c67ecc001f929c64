# GSM8K's word problems on a model that any GPU holds.
model: HuggingFaceTB/SmolLM2-360M-Instruct
dataset:
  path: openai/gsm8k
  subset: main
  system_prompt: Work it out step by step, and put the final answer in \boxed{}.
eval: {path: openai/gsm8k, every: 0}
rewards: [math]

steps: 80
prompts_per_step: 32
# It seldom solves a problem, and a group with no right answer teaches nothing.
group_size: 16
max_req_tokens: 320
max_res_tokens: 256
policy:
  sampling_params: {temperature: 0.8}

trainer:
  # Its weights are large, so a smaller step seldom changes one in bfloat16. At 1e-4 it did not improve.
  optimizer: {lr: 3.0e-5, warmup_steps: 4}
gates:
  - last(eval/avg_reward) > first(eval/avg_reward) + 0.03
  - mean(rl_trainer/gen_kl_error) < 1e-2
  - sum(faults/count_skipped_steps) == 0
