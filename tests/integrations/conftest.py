"""Keeps the tests off the Hub: TRL reports its use there, and bitsandbytes looks for kernels."""

import os
import sys

os.environ["HF_HUB_OFFLINE"] = "1"
if constants := sys.modules.get("huggingface_hub.constants"):  # It has read the variable already.
    constants.HF_HUB_OFFLINE = True
