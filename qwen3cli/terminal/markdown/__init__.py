"""Markdown, rendered a line at a time as it arrives. What is not understood is shown as it was written."""
