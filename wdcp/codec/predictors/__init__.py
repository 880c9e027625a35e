"""The table of all predictors by name. The formula is not in it, since each term has its own."""

from wdcp.codec.predictors import adam, derived, edit, formula, grid, plain, sgd
from wdcp.codec.predictors.base import Predictor
from wdcp.errors import VersionError
from wdcp.format.part import Term

PREDICTORS = {
    predictor.name: predictor
    for predictor in (
        plain.WHOLE,
        plain.DIFFERENCE,
        edit.EDIT,
        adam.ADAM,
        adam.ADAM_SHORT,
        adam.ADAM_BFLOAT16,
        sgd.SGD,
        sgd.SGD_SHORT,
        derived.AVERAGE,
        derived.ROUNDED,
        *grid.GRID.values(),
        *grid.ADAM_GRID.values(),
        *grid.RATIO_GRID.values(),
        *grid.MAXIMUM.values(),
    )
}


def predictor_of(term: Term) -> Predictor:
    if term.predictor == formula.NAME:
        return formula.predictor(term.constants)
    if term.predictor not in PREDICTORS:
        raise VersionError(
            f"This checkpoint uses the predictor {term.predictor!r}, which this wdcp lacks. "
            "Upgrade wdcp."
        )
    return PREDICTORS[term.predictor]
