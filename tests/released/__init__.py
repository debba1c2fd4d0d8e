"""What release 0.1.0 gave and what its users have stored. record.py says how to add to it."""
