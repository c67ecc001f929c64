"""`transformers` models for the trainer and the engines: loading, packed passes, log-probs, LoRA and export."""
