import chex
import jax
import jax.numpy as jnp
import numpy as np

from jaxrl_tree.core.pytree import Struct
from jaxrl_tree.core.ravel import ravel, unravel
from jaxrl_tree.core.xla.table import Table


class Base(Struct):
    x: jax.Array


def test_classes_with_equal_fields_each_run_their_own_program():
    classes = [type("Twin", (Base,), {"offset": i}) for i in range(60)]
    shifted = jax.jit(lambda twin: twin.x + twin.offset)
    assert [shifted(cls(0)) for cls in classes] == list(range(60))
    assert jax.tree.structure(classes[0](0)) != jax.tree.structure(classes[1](0))


def test_ravel_takes_what_has_a_derivative_and_unravel_puts_it_back():
    tree = {
        "a": jnp.array([[1.0, 2.0]]),
        "count": jnp.int32(7),
        "key": jax.random.key(0),
        "z": jnp.array(3.0),
    }
    assert ravel(tree).tolist() == [1, 2, 3] and ravel(tree, discrete=True).tolist() == [1, 2, 7, 3]
    batch = unravel(jnp.arange(6.0).reshape(2, 3), tree, lambda leaf: None)
    assert (batch["a"].tolist(), batch["count"], batch["z"].tolist()) == ([[[0, 1]], [[3, 4]]], None, [2, 5])


def test_a_table_is_one_array_for_each_dtype_with_the_fields_on_top():
    fields = {
        "m": np.arange(12, dtype=np.float32).reshape(3, 2, 2),
        "n": np.int32([5, 6, 7]),
        "v": np.ones(3, np.float32),
    }
    table = jax.device_put(Table.of(fields))
    assert {name: x.shape for name, x in table.arrays.items()} == {"float32": (3, 5), "int32": (3, 1)}
    chex.assert_trees_all_equal(table.fields, fields)

    def change(row, where):
        return table.update(
            row, lambda old: (old | {"m": old["m"].T, "n": old["n"] + 1}, old["v"] + old["n"]), where
        )

    tables, results = jax.jit(jax.vmap(change))(jnp.array([1, 2]), jnp.array([True, False]))
    assert tables.fields["n"].tolist() == [[5, 7, 7], [5, 6, 7]] and results.tolist() == [7, 8]
    assert tables.fields["m"][:, 1].tolist() == [[[4, 6], [5, 7]], [[4, 5], [6, 7]]]
