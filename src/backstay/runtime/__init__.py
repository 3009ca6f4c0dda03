"""Builds and supervises the processes, and runs the demo."""
