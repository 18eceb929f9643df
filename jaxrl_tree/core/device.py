"""Which kind of device programs are built for."""

import jax


def on_cpu() -> bool:
    """Whether that is a CPU. The form for either kind gives the right result on any device."""
    return jax.default_backend() == "cpu"
