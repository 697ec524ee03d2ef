"""Training on the labels alone."""

from typing import Any

from semiseg.batch import Views
from semiseg.lightning_modules.base import Method
from semiseg.networks import Network


class Supervised(Method):
    """One network, trained on labelled images. Methods with one network build on it.

    Args:
        network: The network to train.
    """

    views = Views(strong=0)

    def __init__(self, network: Network, **kwargs: Any) -> None:
        super().__init__({"model": network}, **kwargs)

    @property
    def student(self) -> Network:
        """The network that is trained."""
        return self.students["model"]

    @property
    def teacher(self) -> Network:
        """Its moving average, which labels, is validated and predicts."""
        return self.teachers["model"]
