# An agent on the openai client follows a chain of managers through a directory, with two or three calls of a tool.
model: HuggingFaceTB/SmolLM2-360M-Instruct
dataset: {path: "task:directory"}
eval: {path: "task:directory"}
agent: apps.grpo.directory_agent:solve
rewards: [environment]

steps: 30
prompts_per_step: 16
group_size: 8
trainer:
  optimizer: {lr: 2.0e-5}
gates:
  - last(eval/avg_reward) > first(eval/avg_reward) + 0.2
  - mean(rl_trainer/gen_kl_error) < 1e-2
