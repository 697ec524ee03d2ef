"""The experiments of docs/results.md. Each study queues its runs, and returns what makes its tables."""

from studies.choosing_labels import first_labels, rounds
from studies.clicks import click_budgets, click_curve, clicks, point_strategies, wrong_clicks
from studies.default_recipe import cost, headline, robustness, second_network
from studies.deployment import students, suspects
from studies.less_arithmetic import less_arithmetic
from studies.published_methods import ccssl, trainable_networks

IN_ORDER = (
    cost,
    headline,
    suspects,
    less_arithmetic,
    students,
    second_network,
    robustness,
    first_labels,
    ccssl,
    point_strategies,
    clicks,
    click_budgets,
    wrong_clicks,
    click_curve,
    trainable_networks,
    rounds,
)
STUDIES = {study.__name__: study for study in IN_ORDER}
