"""Tune a baseline by climbing, so that the winner has a worse neighbour on each side of every setting."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any


@dataclasses.dataclass(frozen=True)
class Ladder:
    """The values that a setting can take, in order, and the one to start from."""

    values: Sequence[Any]
    start: Any

    @classmethod
    def around(cls, start: float, factor: float, top: float = float("inf")) -> "Ladder":
        """Far more multiples of `start` than any search reaches, up to `top`."""
        values = [float(f"{start * factor**i:.3g}") for i in range(-20, 21)]
        return cls([value for value in values if value <= top], start)


def climb(score: Callable[..., float], ladders: Mapping[str, Ladder], reach: int = 1) -> dict[str, Any]:
    """Move one setting at a time to a better value within `reach` rungs, until none has any."""

    def settings(rungs: tuple[int, ...]) -> dict[str, Any]:
        return {
            name: ladder.values[rung] for (name, ladder), rung in zip(ladders.items(), rungs, strict=True)
        }

    height = functools.cache(lambda rungs: score(**settings(rungs)))
    best, before = tuple(ladder.values.index(ladder.start) for ladder in ladders.values()), None
    while best != before:
        before = best
        for i, ladder in enumerate(ladders.values()):
            for step in (sign * size for size in range(1, reach + 1) for sign in (1, -1)):
                while 0 <= best[i] + step < len(ladder.values):
                    other = (*best[:i], best[i] + step, *best[i + 1 :])
                    if not height(other) > height(best):
                        break
                    best = other
    return settings(best)
