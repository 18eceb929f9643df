"""The one way in which a table is read from a file."""

import dataclasses
import os
import warnings
from typing import Any

import numpy as np

from jaxrl_tree.core import checks


@dataclasses.dataclass(frozen=True, kw_only=True)
class Dialect:
    """How a file is written."""

    separator: str = ","
    """What stands between two cells of the file."""
    decimal: str = "."
    """Its decimal mark."""
    encoding: str = "utf-8"
    """Such as cp1252 or utf-16."""

    @property
    def advice(self) -> str:
        """For a message about a file that may be written otherwise."""
        return (
            f"It was read as {self.encoding}, with {self.separator!r} between cells, {self.decimal!r} in "
            "numbers and the header on the first line. Name others with --encoding, --separator and --decimal"
        )


def read_frame(path: str | os.PathLike[str], needed: list[str], dialect: Dialect) -> Any:
    """A pandas frame that has these columns, without empty rows and columns.

    Its index has the number of each data row, from 1.
    """
    pandas = checks.optional("pandas", "data")
    try:
        # As a file, so that a path is never taken for a URL. A row that is too long is only a warning.
        with (
            open(os.path.expanduser(path), "rb") as file,
            warnings.catch_warnings(action="error", category=pandas.errors.ParserWarning),
        ):
            frame = pandas.read_csv(
                file,
                sep=dialect.separator.replace("\\t", "\t"),
                decimal=dialect.decimal,
                encoding=dialect.encoding,
                index_col=False,
                skipinitialspace=True,
                low_memory=False,
            )
    except OSError as error:
        raise ValueError(f"{path} cannot be opened: {error.strerror}") from None
    except pandas.errors.EmptyDataError:
        raise ValueError(f"{path} is empty") from None
    except (ValueError, LookupError, Warning) as error:
        raise ValueError(f"{path} is not a table: {str(error).strip()}. {dialect.advice}") from None
    frame = frame.rename(columns=str.strip).set_axis(frame.index + 1).dropna(how="all")
    if frame.empty:
        raise ValueError(f"{path} is empty")
    for name in needed:
        if list(frame).count(name) != 1 or f"{name}.1" in frame:  # as pandas renames a second one
            raise ValueError(f"{path} must have one column {name!r}, but has {list(frame)}. {dialect.advice}")
        if frame[name].isna().all():
            raise ValueError(f"column {name!r} of {path} is empty")
    return frame[[name for name in frame if frame[name].notna().any()]]


def numbers(path: str | os.PathLike[str], column: Any, dialect: Dialect) -> np.ndarray:
    """A column of numbers or flags, with NaN for its empty cells."""
    found = checks.optional("pandas", "data").to_numeric(column, errors="coerce").astype(float)
    if len(bad := column[column.notna() & ~np.isfinite(found)]):
        raise ValueError(
            f"column {column.name!r} of {path} must hold finite numbers, but data row {bad.index[0]} has "
            f"{str(bad.iloc[0])!r}. {dialect.advice}"
        )
    return found.to_numpy()
