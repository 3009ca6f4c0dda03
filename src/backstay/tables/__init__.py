"""The one reader of users' CSV and JSON Lines."""
