"""Finding, downloading and reading checkpoints."""
