"""`qwen3 chat`: the command, its loop, the state of a chat, and the slash commands."""
