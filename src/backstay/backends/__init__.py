"""The stores outside the state folder's own files."""
