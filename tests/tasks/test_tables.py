import functools

import jax
import numpy as np
import pytest

from experiments import recordings
from jaxrl_tree import tree
from jaxrl_tree.tasks import csv_file, tables
from tests import seeds

CLEAN = "a,y,b\n" + "".join(f"{i},{i * i},0.5\n" for i in range(12))


def read(tmp_path, text, encoding="utf-8", **dialect):
    (tmp_path / "t.csv").write_bytes(text.encode(encoding))
    return tables.read_csv(tmp_path / "t.csv", "y", **dialect)


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CLEAN,
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace(",", " , "),
        CLEAN + "\n,,\n",
        CLEAN.replace("\n", ",\n"),
        CLEAN.replace("y", '"y"'),
        CLEAN.replace("5\n", "5,\n"),
        CLEAN.replace("b", "NA"),
        CLEAN + "12,,0.5\n",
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
        (CLEAN.replace(",", ";"), r"has \['a;y;b'\].*--separator"),
        (CLEAN.replace("b", "y"), "one column 'y'"),
        (CLEAN.replace("a", ""), "column 1 .* has no name"),
        (CLEAN.replace("3,9,0.5", "3,9,high"), "column 'b' .* data row 4 has 'high'"),
        (CLEAN.replace("0.5", '"0,5"'), "column 'b' .* has '0,5'.*--decimal"),
        ("a,y\n" + "".join(f"id{i},{i}\n" for i in range(12)), "12 different texts"),
        (CLEAN.replace("5\n", "5,7\n"), "not a table"),
        (CLEAN.replace("3,9", "3,9,9"), "not a table"),
        (CLEAN[:30], "column|at least 10 rows"),
        ("a,y\n" + 6 * "red,1\nRed,2\n", "both 'red' and 'Red'"),
        ("", "is empty"),
        (",,\n", "is empty"),
    ],
)
def test_bad_files_name_the_cause(tmp_path, text, message):
    with pytest.raises(ValueError, match=message):
        read(tmp_path, text)


def test_flags_categories_and_empty_cells_are_data(tmp_path):
    rows = "1,True,red,1\n,False,blue ,2\n3,,,3\n4,TRUE,red,4\n"
    table = read(tmp_path, "a,on,clay,y\n" + 3 * rows)
    expected = [[1, 1, 0, 1], [np.nan, 0, 1, 0], [3, np.nan, 0, 0], [4, 1, 0, 1]]
    np.testing.assert_array_equal(table.features, 3 * expected)
    assert np.isfinite(table.references(seeds.key())).all()


def test_another_dialect_is_named(tmp_path):
    text = CLEAN.replace(",", ";").replace(".", ",").replace("a", "ä")
    with pytest.raises(ValueError, match="--encoding"):
        read(tmp_path, text, "cp1252")
    table = tables.read_csv(tmp_path / "t.csv", "y", separator=";", decimal=",", encoding="cp1252")
    np.testing.assert_array_equal(table.features, [[i, 0.5] for i in range(12)])


def test_the_recordings_script_reads_files_in_the_same_way(tmp_path):
    file, dialect = tmp_path / "tanks.csv", csv_file.Dialect()
    with pytest.raises(SystemExit, match="cannot be opened"):
        recordings.read_tanks(file, dialect)
    file.write_text("")
    with pytest.raises(SystemExit, match="is empty"):
        recordings.read_tanks(file, dialect)
    file.write_text("uEst,uVal,yEst,yVal\n1,2,3,4,\n5,6,7,8,\n")
    columns = {name: x.tolist() for name, x in recordings.read_tanks(file, dialect).items()}
    assert columns == {"uEst": [1, 5], "uVal": [2, 6], "yEst": [3, 7], "yVal": [4, 8]}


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
