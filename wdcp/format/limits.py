"""Size limits, far above real use. Writers enforce them, and readers treat excess as damage."""

MAX_NESTING = 64
MAX_TENSORS = 500_000
MAX_NAME_LENGTH = 1024
MAX_DIMENSIONS = 32
MAX_RECORD_BYTES = 128 << 20
MAX_CHUNK_ELEMENTS = 1 << 20
# Of one part. No base can list this many chunks in an index of `MAX_RECORD_BYTES`.
MAX_CHUNKS = 1 << 23
MAX_STATE_BYTES = 16 << 40
# Chunk records differ in their offsets, so even those of a state of zeros compress under 60 times.
MAX_CHUNK_RECORD_COMPRESSION = 256
MAX_BUNDLE_PIECES = 8
# The pieces of a bundle, and of all the earlier bundles that its old values come from.
MAX_REPLAYED_PIECES = 16
# How many of a checkpoint's non-finite tensors are recorded by name.
MAX_NON_FINITE = 4
MAX_METRICS = 256
MAX_REPLAY = 1024
MAX_TOLERANCE = 2
MAX_STEP = (1 << 63) - 1
# Part names have room for 18 digits of it, and a forwarded run must be able to go on.
MAX_EPOCH = 10**17
