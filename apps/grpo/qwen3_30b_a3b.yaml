# The 32B recipe for a mixture of experts, on the same four nodes.
defaults: qwen3_32b.yaml
model: Qwen/Qwen3-30B-A3B

trainer:
  # Each node holds every expert once, so tokens never leave it. FSDP2 shards the experts between the two nodes.
  parallelism: {ep: 8}
  # In bfloat16 the trainer would choose other experts than the sampler for some tokens.
  router_replay: true
