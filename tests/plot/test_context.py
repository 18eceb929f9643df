import io

import numpy as np
import pytest
from matplotlib.figure import Figure

from jaxrl_tree.plot import context as plot


def test_guesses_are_drawn_with_their_interval_under_their_own_names():
    ax, truth = Figure().subplots(), {"_cost $\\x$": np.zeros(5), "w": np.ones((5, 2))}
    plot.guesses(ax, truth, truth, {name: np.ones_like(x) for name, x in truth.items()})
    ax.figure.savefig(io.BytesIO())  # as mathematics, the first name would not parse
    assert [text.get_text() for text in ax.get_legend().get_texts()][1:] == ["w[0]", "w[1]"]
    assert ax.collections[0].get_paths()[0].vertices[:, 1].max() == pytest.approx(1.645)
    with pytest.raises(ValueError, match=r"guessed has shape \(5, 1\)"):
        plot.guesses(ax, truth, np.zeros(5))


def test_recovery_is_the_median_share_of_the_first_error():
    ax = Figure().subplots()
    plot.recovery(ax, [[[4, 2, 0.4], [2, 0.2, 0.02], [1, 0.3, np.inf]]], "ours")
    np.testing.assert_allclose(ax.lines[0].get_ydata(), [1, 0.3, 0.1])


def test_errors_follow_one_another():
    ax = Figure().subplots()
    plot.errors(ax, [[4, 2], [3, 1]])
    assert ax.lines[-1].get_ydata().tolist() == [4, 2, 3, 1]
