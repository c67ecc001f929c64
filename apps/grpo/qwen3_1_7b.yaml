# GSM8K on one 80 GB GPU, which the trainer, the reference and the policy share. The larger recipes inherit from it.
defaults: gsm8k_smollm2.yaml
model: Qwen/Qwen3-1.7B
eval: {every: 25}

steps: 200
prompts_per_step: 16
group_size: 8
# Qwen3 thinks before it answers.
max_res_tokens: 1024
policy:
  sampling_params: {temperature: 1.0}
loss: {beta: 0.04}
trainer:
  optimizer: {lr: 1.0e-6, warmup_steps: 10, decay: constant}
