"""The table of all predictors by name. Each family has its own module."""

from wdcp.codec.predictors import adam, derived, grid, plain, sgd

PREDICTORS = {
    predictor.name: predictor
    for predictor in (
        plain.WHOLE,
        plain.DIFFERENCE,
        adam.ADAM,
        adam.ADAM_SHORT,
        adam.ADAM_BFLOAT16,
        sgd.SGD,
        sgd.SGD_SHORT,
        derived.AVERAGE,
        derived.ROUNDED,
        *grid.GRID.values(),
        *grid.ADAM_GRID.values(),
    )
}
