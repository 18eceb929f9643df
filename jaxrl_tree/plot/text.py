"""Users' words in figures."""


def plain(text: str) -> str:
    """Text that matplotlib shows as it is: `$` would start mathematics, and a first `_` hide a label."""
    return text.replace("$", r"\$").replace("_", "\u200b_", text.startswith("_"))
