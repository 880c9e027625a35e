"""One module per family of predictors, and the table of them all."""

from wdcp.codec.predictors import adam, plain

PREDICTORS = {
    predictor.name: predictor
    for predictor in (plain.WHOLE, plain.DIFFERENCE, adam.ADAM, adam.ADAM_SHORT)
}
