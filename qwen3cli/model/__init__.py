"""The Qwen3 decoder, written once, and the plain-torch operations that define its right answer."""
