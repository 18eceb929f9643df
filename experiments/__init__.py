"""One short script per result. Run each as `python -m experiments.NAME --help`."""
