"""Plain types and constants that every other layer shares."""
