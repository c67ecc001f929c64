# A small vision-language model learns to count the red circles in a picture. At first it counts the others too.
model: HuggingFaceTB/SmolVLM-256M-Instruct
# One tile of 64 tokens. By default its processor scales every picture up, and cuts it into 17.
image_processor_kwargs: {do_image_splitting: false, size: {longest_edge: 512}}
dataset: {path: "task:circles"}
eval: {path: "task:circles", every: 50, max_prompts: 256}
rewards: [count]

steps: 50
prompts_per_step: 24
group_size: 16
max_req_tokens: 128
max_res_tokens: 10
policy:
  # It is sure of its wrong counts, and a group with no right answer teaches nothing.
  sampling_params: {temperature: 1.3}

trainer:
  # At 1e-5 it learns as fast, and then collapses to a few answers.
  optimizer: {lr: 4.0e-6, warmup_steps: 4}
gates:
  - last(eval/avg_reward) > first(eval/avg_reward) + 0.2
  - sum(faults/count_skipped_steps) == 0
