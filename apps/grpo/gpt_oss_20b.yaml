# Four SLURM nodes. The published MXFP4 experts are dequantized as they are read, and every role holds bfloat16.
defaults: qwen3_30b_a3b.yaml
model: openai/gpt-oss-20b
