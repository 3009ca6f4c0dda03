"""What serving cost, and what tenants are charged."""
