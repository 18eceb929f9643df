import numpy as np
import pytest
from matplotlib.figure import Figure

from jaxrl_tree import plot


def test_densities_and_ellipses_lie_on_the_sine(sine):
    config, state, _ = sine()
    axes = Figure().subplots(1, 4)
    for ax, draw in zip(axes[:2], (plot.tree.policy, plot.tree.behaviour), strict=True):
        draw(ax, config, state)
        corners, ridge = (
            np.asarray(ax.collections[0].get_coordinates()),
            ax.collections[0].get_array().argmax(0),
        )
        assert np.median(np.abs(corners[ridge, 0, 1] - np.sin(np.pi * corners[0, :-1, 0]))) < 0.05
    plot.tree.ellipses(axes[2], config, state)
    x, y = np.array([line.get_xydata().mean(0) for line in axes[2].lines]).T
    assert np.median(np.abs(y - np.sin(np.pi * x))) < 0.03
    plot.tree.structure(axes[3], config, state)
    assert len(axes[3].collections[0].get_offsets()) == len(axes[3].lines) + 1 == state.leaves
    with pytest.raises(ValueError, match=r"dims\[1\]"):
        plot.tree.ellipses(axes[2], config, state, dims=(0, 1))


def test_a_learning_curve_shows_block_means_and_its_label_as_text():
    ax = Figure().subplots()
    plot.curves.learning_curve(ax, [[0, 2, 4, np.nan], [2, 4, 6, 6]], r"_cost in $\bad$", every=10, points=2)
    np.testing.assert_array_equal(ax.lines[0].get_xydata(), [[20, 2], [40, 5]])
    assert len(ax.legend().get_texts()) == 1
    ax.figure.draw_without_rendering()
