"""What callers got and what it cost: records, objectives, alerts, cost and feedback."""
