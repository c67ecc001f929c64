# Qwen3-8B's base model learns to chat, on one host of eight 80 GB GPUs.
model: Qwen/Qwen3-8B-Base
dataset: {path: allenai/tulu-3-sft-mixture}

steps: 7000
rows_per_step: 128
max_sequence_tokens: 4096

trainer:
  optimizer: {lr: 5.0e-6, warmup_steps: 200, decay: linear}
checkpoint: {every: 500}
actors:
  trainer: {procs: 8}
gates:
  - mean(rl_trainer/avg_sft_loss[-50:]) < 0.9 * mean(rl_trainer/avg_sft_loss[1:10])
  - sum(faults/count_skipped_steps) == 0
