"""Loading a model, and the one generation loop behind every command and the Python API."""
