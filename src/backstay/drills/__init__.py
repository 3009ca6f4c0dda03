"""Fault scenarios, and what their callers must see."""
