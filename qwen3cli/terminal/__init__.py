"""What the user sees and types. It knows nothing of models."""
