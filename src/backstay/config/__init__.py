"""The config's schema, and reading it from a file."""
