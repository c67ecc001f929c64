# Latent attention and experts, on four SLURM nodes.
defaults: qwen3_30b_a3b.yaml
model: zai-org/GLM-4.7-Flash
