"""The experiments of docs/results.md. Each study queues its runs, and returns what makes its tables."""

from studies.default_recipe import cost, headline, robustness, second_network

STUDIES = {study.__name__: study for study in (cost, headline, second_network, robustness)}
