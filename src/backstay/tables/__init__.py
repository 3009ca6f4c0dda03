"""The one reader of users' CSV and JSON Lines, and the one writer of CSV."""
