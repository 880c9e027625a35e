"""Saving a DeepSpeed engine, with wdcp and with its own `save_checkpoint`."""
