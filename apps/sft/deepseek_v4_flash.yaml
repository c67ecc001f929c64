# DeepSeek-V4 Flash on 16 SLURM nodes of eight 80 GB GPUs. Add your own provisioner.slurm.partition and account.
defaults: deepseek_v3.yaml
model: deepseek-ai/DeepSeek-V4-Flash-Base
# It is published with no chat template. The path is from the root of the repository.
chat_template: apps/sft/deepseek_v4.jinja

rows_per_step: 1024
max_sequence_tokens: 32768
trainer:
  # Two experts of each layer on a rank. A node's GPUs split the tokens of each micro-batch.
  parallelism: {cp: 8, ep: 128}
actors:
  trainer: {hosts: 16}
