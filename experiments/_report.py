"""What every experiment shares: flags, seeds, and the folder of numbers, figures, settings and versions."""

import dataclasses
import importlib.metadata
import json
import platform
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import pandas as pd
import tyro
from jaxtyping import ArrayLike, PRNGKeyArray
from matplotlib.figure import Figure

from jaxrl_tree import stats
from jaxrl_tree.filtering.coverage import Z90


@dataclasses.dataclass(frozen=True, kw_only=True)
class Flags:
    """The flags of every experiment."""

    seeds: int = 16
    """How many seeds to run."""
    first_seed: int = 1000
    """Defaults were tuned on seeds below 100, and results are reported from 1000 up."""
    out: Path = Path("results")
    """Results go to a folder in this one, named after the experiment."""
    tiny: bool = False
    """Run at a size that only shows that the script works."""

    def keys(self) -> PRNGKeyArray:
        """One key per seed."""
        return jax.vmap(jax.random.key)(self.first_seed + jnp.arange(self.seeds))


F = TypeVar("F", bound=Flags)


class Report:
    """Writes one experiment's results to its folder, each as soon as it exists."""

    def __init__(self, name: str, flags: Flags) -> None:
        self.folder = flags.out / name
        self.folder.mkdir(parents=True, exist_ok=True)
        about = {
            "settings": dataclasses.asdict(flags),
            "python": platform.python_version(),
            "device": jax.devices()[0].device_kind,
            "versions": dict(sorted((d.name, d.version) for d in importlib.metadata.distributions())),
        }
        (self.folder / "settings.json").write_text(json.dumps(about, indent=1, default=str))

    def table(self, name: str, rows: Sequence[Mapping[str, Any]]) -> None:
        """Print the rows and write them as CSV."""
        frame = pd.DataFrame(rows)
        frame.to_csv(self.folder / f"{name}.csv", index=False)
        print(
            f"\n{name}\n{frame.to_string(index=False, na_rep='', float_format='{:.4g}'.format)}", flush=True
        )

    def figure(self, name: str, figure: Figure) -> None:
        """Write the figure as PNG."""
        figure.savefig(self.folder / f"{name}.png", dpi=110)


def interval(per_seed: ArrayLike, digits: int = 3) -> str:
    """The mean over seeds with its 95% bootstrap interval."""
    return f"{stats.mean(per_seed):.{digits}f}"


def covered(errors: Any, std: Any) -> float:
    """How often a 90% interval held."""
    return float(jnp.mean(jnp.abs(errors) <= Z90 * std))


def prepare(tiny: bool) -> None:
    """Set JAX up, in the script's process or in a worker's."""
    jax.config.update("jax_compilation_cache_dir", ".cache/jax")
    jax.config.update("jax_disable_most_optimizations", tiny)  # tiny runs are all compilation


def launch(main: Callable[[F, Report], None], flags: type[F], script: str) -> None:
    """Parse the command line and run `main`. Pass `__file__` as `script`."""
    parsed = tyro.cli(flags, description=main.__globals__["__doc__"])
    prepare(parsed.tiny)
    main(parsed, Report(Path(script).stem, parsed))
