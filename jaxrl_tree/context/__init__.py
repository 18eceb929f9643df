"""Context discernment."""
