"""The embedded engine, which needs only torch: its decoders, its KV cache and its sampling."""
