"""Reads graphs from files, tables and names, and stores them as prepared folders."""
