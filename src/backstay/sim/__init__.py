"""A simulated engine, and recorded workloads to send to any endpoint."""
