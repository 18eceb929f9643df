import functools

import jax
import numpy as np
import pytest

from jaxrl_tree import tree
from jaxrl_tree.tasks import tables
from tests import seeds

CLEAN = "a,y,b\n" + "".join(f"{i},{i * i},0.5\n" for i in range(12))


def read(tmp_path, text, encoding="utf-8", target="y"):
    (tmp_path / "t.csv").write_bytes(text.encode(encoding))
    return tables.read_csv(tmp_path / "t.csv", target)


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CLEAN,
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace(",", " , "),
        CLEAN + "\n,,\n",
        CLEAN.replace("\n", ",\n"),
        CLEAN.replace("y", '"y"'),
    ],
)
def test_files_as_people_save_them_read_as_the_clean_one(tmp_path, text):
    table = read(tmp_path, text)
    np.testing.assert_array_equal(table.features, [[i, 0.5] for i in range(12)])
    np.testing.assert_array_equal(table.target, np.arange(12) ** 2)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.replace("y", "z"), r"one column 'y'.*\['a', 'z', 'b'\]"),
        (CLEAN.replace(",", ";"), r"split at commas, its columns are \['a;y;b'\]"),
        (CLEAN.replace("b", "y"), "one column 'y'"),
        (CLEAN.replace("a", ""), "column 1 .* has no name"),
        (CLEAN.replace("3,9,0.5", "3,9,high"), "column 'b' .* data row 4 has 'high'"),
        (CLEAN.replace("3,9", "3,"), "column 'y' .* data row 4 has nothing"),
        (CLEAN.replace("3,9", "3,9,9"), "not a UTF-8, comma-separated table"),
        (CLEAN[:30], "column|at least 10 rows"),
        ("", "not a UTF-8, comma-separated table"),
        (",,\n", "is empty"),
    ],
)
def test_bad_files_name_the_cause(tmp_path, text, message):
    with pytest.raises(ValueError, match=message):
        read(tmp_path, text)


def test_the_tree_generalises_on_diabetes_instead_of_memorising_it():
    table = tables.diabetes()

    @jax.jit
    def held_out(key):
        bandit = table.bandit(key)
        config = tree.Config.create(bandit.stimulus_dim, bandit.low, bandit.high)
        state, history = tree.train(config, key, bandit.task, 100_000)
        exam = jax.vmap(bandit.exam)(np.arange(bandit.exam_size))[0]
        return bandit.examine(functools.partial(tree.greedy, config, state)), history.stimulus[:5000], exam

    keys = jax.random.split(seeds.key(0), 8)
    losses, seen, exam = zip(*map(held_out, keys), strict=True)
    assert not set(map(tuple, seen[0].tolist())) & set(map(tuple, exam[0].tolist()))
    constant, least_squares = np.mean([table.references(key) for key in keys], 0)
    assert least_squares < np.mean(losses) < 0.93 * constant
