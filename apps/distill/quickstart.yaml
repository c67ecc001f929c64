# SmolLM2-135M learns to answer as SmolLM2-360M does. It needs no GPU.
model: HuggingFaceTB/SmolLM2-135M-Instruct
teacher: HuggingFaceTB/SmolLM2-360M-Instruct
output_dir: runs/distill_quickstart
dataset:
  path: task:last_word

steps: 12
prompts_per_step: 8
group_size: 2
max_req_tokens: 96
max_res_tokens: 16

trainer:
  optimizer:
    lr: 2.0e-5
gates:
  - mean(distill/kl[-3:]) < mean(distill/kl[:3])
