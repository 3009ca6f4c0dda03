"""The ledger's schema, one revision at a time. A revision never changes once released."""
