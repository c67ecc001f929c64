"""Trains a model under FSDP2: its passes, its optimizer, its parallelism and its checkpoints."""
