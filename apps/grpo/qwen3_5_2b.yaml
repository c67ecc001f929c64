# The 1.7B recipe for a hybrid of gated delta nets and attention, on the same GPU. GSM8K needs no vision tower.
defaults: qwen3_1_7b.yaml
model: Qwen/Qwen3.5-2B
