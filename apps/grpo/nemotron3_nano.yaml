# A hybrid of Mamba-2, attention and experts, on four SLURM nodes.
defaults: qwen3_30b_a3b.yaml
model: nvidia/NVIDIA-Nemotron-3-Nano-30B-A3B-BF16
