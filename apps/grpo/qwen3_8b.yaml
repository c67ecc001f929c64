# One host of eight 80 GB GPUs: four train, three sample and one is the reference.
defaults: qwen3_1_7b.yaml
model: Qwen/Qwen3-8B

prompts_per_step: 32
max_res_tokens: 2048
actors:
  trainer: {procs: 4}
services:
  policy: {num_replicas: 3}
# A model of this size starts near the top of GSM8K.
gates:
  - last(eval/avg_reward) >= first(eval/avg_reward)
  - last(eval/avg_reward) > 0.85
  - mean(rl_trainer/gen_kl_error) < 1e-2
  - sum(faults/count_skipped_steps) == 0
