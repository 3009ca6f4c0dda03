"""What Backstay keeps on disk."""
