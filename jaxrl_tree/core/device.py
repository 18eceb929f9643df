"""Which kind of device programs are built for."""

import jax


def on_cpu() -> bool:
    """Whether that is a CPU. The form for either kind gives the right result on any device."""
    chosen = jax.config.jax_default_device  # type: ignore[attr-defined]
    return getattr(chosen, "platform", chosen or jax.default_backend()) == "cpu"
