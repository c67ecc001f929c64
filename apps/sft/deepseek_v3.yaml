# DeepSeek-V3 on 32 SLURM nodes of eight 80 GB GPUs, the fewest on which `forge plan` fits it.
# Add your own provisioner.slurm.partition and account.
defaults: tulu3_4k.yaml
# Its FP8 weights are dequantized as they are read.
model: deepseek-ai/DeepSeek-V3

steps: 500
rows_per_step: 2048
trainer:
  # Four experts of each layer on a rank, and FSDP2 shards those over the four ranks that hold the same ones.
  parallelism: {ep: 64}
  optimizer: {warmup_steps: 20}
checkpoint: {every: 100}
actors:
  trainer: {hosts: 32}
provisioner:
  launcher: slurm
  slurm: {gpus_per_node: 8, time: "24:00:00", requeue: true}
