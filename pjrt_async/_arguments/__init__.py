"""Checks, converts and copies what callers pass."""
