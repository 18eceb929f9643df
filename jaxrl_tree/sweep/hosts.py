"""Share results between the processes of a `jax.distributed` job. With one process nothing is sent."""

import functools
from collections.abc import Iterator

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

_MESSAGE = 2**20  # bytes; one size means one compilation, and bounds the memory
_ROUNDS = 16


def largest(array: np.ndarray) -> np.ndarray:
    """The largest of each byte of `array` over all processes: one's value, where the rest hold zeros."""
    if jax.process_count() == 1:
        return array
    firsts = {device.process_index: device for device in reversed(jax.devices())}
    mesh = Mesh(np.array([firsts[i] for i in sorted(firsts)]), ("hosts",))
    data = np.ascontiguousarray(array).reshape(-1).view(np.uint8).copy()
    for start in range(0, len(data), _MESSAGE):
        part = data[start : start + _MESSAGE]
        padded = np.pad(part, (0, _MESSAGE - len(part)))
        sent = jax.make_array_from_process_local_data(NamedSharding(mesh, PartitionSpec("hosts")), padded)
        part[:] = np.asarray(_reduce(mesh, sent).addressable_data(0))[: len(part)]
    return data.view(array.dtype).reshape(array.shape)


def agree(text: str) -> bool:
    """Whether every process holds the same text, of one length."""
    mine = np.frombuffer(text.encode(), np.uint8)
    return bool((largest(mine) == ~largest(~mine)).all())


def rounds(runs: np.ndarray, chunk: int, workers: int) -> Iterator[tuple[list[np.ndarray], int]]:
    """Deal out the runs. Each round gives this process's chunks, and the number of runs that others took.

    Processes meet after each round, so that none waits long enough at the end for its connection to lapse.
    """
    count, me = jax.process_count(), jax.process_index()
    # A round fills every worker of the widest process, and all processes must cut the runs alike.
    width = 2 ** int(largest(np.array([(workers * chunk - 1).bit_length()], np.uint8))[0]) * count
    size = len(runs) if count == 1 else width * max(4, len(runs) // (width * _ROUNDS))
    for start in range(0, len(runs), size):
        everyone = runs[start : start + size]
        mine = everyone[me::count]
        yield [mine[i : i + chunk] for i in range(0, len(mine), chunk)], len(everyone) - len(mine)
        largest(np.zeros(1, np.uint8))


def exchange(leaves: list[np.ndarray], held: np.ndarray) -> None:
    """Fill in each row that some process holds. `held` says which rows this one does."""
    if jax.process_count() == 1:
        return
    # One process speaks for each row. Its number is settled a byte at a time, as bytes are what is compared.
    for byte in jax.process_index().to_bytes(2):
        held = held & (largest(np.where(held, byte, 0).astype(np.uint8)) == byte)
    for leaf in leaves:
        leaf[~held] = 0
        leaf[...] = largest(leaf)


@functools.partial(jax.jit, static_argnums=0)
def _reduce(mesh: Mesh, data: jax.Array) -> jax.Array:
    over_hosts = functools.partial(jax.lax.pmax, axis_name="hosts")
    return jax.shard_map(over_hosts, mesh=mesh, in_specs=PartitionSpec("hosts"), out_specs=PartitionSpec())(
        data
    )
