# The hybrid with experts, on four SLURM nodes.
defaults: qwen3_30b_a3b.yaml
model: Qwen/Qwen3.5-35B-A3B
