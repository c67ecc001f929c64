# DeepSeek-V3's architecture at 16B, on four SLURM nodes.
defaults: qwen3_30b_a3b.yaml
model: moonshotai/Moonlight-16B-A3B-Instruct
# Its tokenizer exists only as Python files in the model's repository, which this lets run. Read them first.
trust_remote_code: true
# It starts lower on GSM8K than Qwen3 does.
gates:
  - last(eval/avg_reward) > first(eval/avg_reward)
  - mean(rl_trainer/gen_kl_error) < 1e-2
  - sum(faults/count_skipped_steps) == 0
