"""The life of a request, on one event loop that does nothing slow."""
