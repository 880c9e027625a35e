"""The families of optimizers that can be predicted. Each has its own module.

A family is a function that writes one optimizer step as expressions. Where implementations differ,
it lists the alternatives, and `search` finds those that fit a sample of the values.
"""

from collections.abc import Callable
from typing import NamedTuple

from wdcp.codec.families import adam, lion, muon, rmsprop, sgd
from wdcp.codec.families.draft import Draft
from wdcp.format.part import Term


class Family(NamedTuple):
    describe: Callable[[Draft], Term]
    # How many tensors of optimizer state it predicts beside the weight.
    state: int


# The first that is exact wins, so those that predict more of the state come first.
FAMILIES = (
    Family(adam.amsgrad, 3),
    Family(rmsprop.centered_with_momentum, 3),
    Family(adam.adam, 2),
    Family(rmsprop.centered, 2),
    Family(rmsprop.with_momentum, 2),
    Family(sgd.sgd, 1),
    Family(lion.lion, 1),
    Family(muon.muon, 1),
    Family(rmsprop.rmsprop, 1),
    Family(muon.short_update, 0),
)
