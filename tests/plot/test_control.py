import numpy as np
import pytest
from matplotlib.figure import Figure
from PIL import Image

from jaxrl_tree import plot
from jaxrl_tree.context.control import Trajectory


def test_trajectories_are_drawn_in_time_and_labels_stay_text():
    ax = Figure().subplots()
    plot.control.trajectories(ax, {r"costs $1 \oops $2": [3.0, 4.0, 5.0]}, dt=0.5, jump=1)
    np.testing.assert_array_equal(ax.lines[0].get_xydata(), [[0, 3], [0.5, 4], [1, 5]])
    ax.legend()
    ax.figure.draw_without_rendering()
    with pytest.raises(ValueError, match=r"shape \(3, 2\)"):
        plot.control.trajectories(ax, {"wide": np.zeros((3, 2))})


def test_the_flight_ends_where_the_craft_does(tmp_path):
    states = np.outer(np.arange(9) / 8, [1, 0.5, np.pi / 2, 0, 0, 0])
    run = Trajectory(states, np.ones((9, 2)), None, {"left": np.ones(9), "right": np.ones(9) / 2}, None, None)
    ax = Figure((2, 2)).subplots()
    plot.control.flight(ax, {"craft": run}).save(tmp_path / "flight.gif", writer="pillow")
    np.testing.assert_allclose(ax.lines[1].get_xydata(), [[1, 0.3], [1, 0.7]])
    with Image.open(tmp_path / "flight.gif") as gif:
        assert gif.n_frames == 3 and "100% and 50%" in ax.get_title()
