# A small model learns to prefer the last word of a list to its other words. It needs no GPU.
model: HuggingFaceTB/SmolLM2-135M-Instruct
output_dir: runs/dpo_quickstart
dataset:
  path: task:last_word_pairs
eval:
  path: task:last_word_pairs
  every: 6
  max_prompts: 32

steps: 12
prompts_per_step: 8
max_sequence_tokens: 96

trainer:
  optimizer:
    lr: 2.0e-5
gates:
  - last(eval/dpo/accuracy) > 0.8
