"""Decides what is wrong, and tells whoever must know."""
