"""The behaviour tree."""
