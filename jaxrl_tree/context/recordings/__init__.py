"""Recordings of several units (patients, machines, sessions), and their population under a model."""

from jaxrl_tree.context.recordings.population import Population, from_recordings

__all__ = ["Population", "from_recordings"]
