"""What a deployment survives, and what it needs."""
