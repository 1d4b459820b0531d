"""The commands. Nothing here imports torch until a command runs."""
