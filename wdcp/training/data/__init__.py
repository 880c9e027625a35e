"""The position in the training data, and the random states that decide its order."""
