"""The ways to run the one forward pass."""
