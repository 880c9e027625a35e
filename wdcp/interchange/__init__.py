"""Imports, exports and copies checkpoints, in wdcp's format and in those of other tools."""
