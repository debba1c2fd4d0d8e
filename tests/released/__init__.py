"""What the releases gave and what their users have stored. record.py says how to add to it."""
