"""Dual Heuristic Programming."""
