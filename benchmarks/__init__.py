"""Timing qwen3cli beside its peers. Install them with `pip install -e ".[peers]"`."""
