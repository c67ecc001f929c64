# The same in packs of 32k tokens, each split over the host's eight GPUs. First write the packs:
#   forge data prepare allenai/tulu-3-sft-mixture tulu3_32k.arrow --config=tulu3_32k_cp8 --pack=32768
defaults: tulu3_4k.yaml
dataset: {path: tulu3_32k.arrow}

steps: 2000
rows_per_step: 8
max_sequence_tokens: 32768
trainer:
  # The longest sequence is then 4,096 tokens on each rank, as in the 4k recipe.
  parallelism: {cp: 8}
