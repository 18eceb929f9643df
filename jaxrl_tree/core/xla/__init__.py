"""How programs are made fast on XLA: one-kernel loops, row tables and masked writes.

Only drivers import this package. Equations never do, so they can be read and tested without it.
"""
