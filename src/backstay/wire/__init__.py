"""Bytes to values: HTTP, server-sent events and the shapes of each API."""
