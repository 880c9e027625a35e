"""Lists every tensor of a checkpoint, on all ranks, reading only the indexes."""

from collections import Counter
from dataclasses import dataclass

from wdcp.format import tree
from wdcp.format.part import Piece
from wdcp.reader.checkpoint import CheckpointReader


@dataclass(frozen=True)
class Tensor:
    """One named tensor in the state. A tensor that ranks share is listed under the lowest rank."""

    name: str
    entry: str
    reader: CheckpointReader
    # The dtype and shape of the whole tensor, with the name that it is stored under.
    piece: Piece
    # The bytes that this save wrote for it. A bundle's bytes are divided among its tensors by size.
    stored_bytes: int
    tied_to: str | None
    # For an optimizer's moment or a moving average, the weight that it is bundled with.
    weight: str | None

    @property
    def rank(self) -> int:
        return self.reader.rank


def inventory(first: CheckpointReader) -> list[Tensor]:
    """List the tensors rank by rank, in the order of the state."""
    parts, checkpoint = first.reader, first.checkpoint
    # A stored tensor's key is its name and its rank, or its name and None if ranks share it.
    written: Counter[tuple[str, int | None]] = Counter()
    weights: dict[tuple[str, int | None], str] = {}
    for rank, part in enumerate(checkpoint.parts):
        for pieces, chunks in parts.open(part).bundles.items():
            stored = sum(chunk.size for chunk in chunks if chunk and not chunk.source)
            whole = max(sum(piece.nbytes for piece in pieces), 1)
            for piece in pieces:
                key = piece.name, None if piece.box else rank
                written[key] += stored * piece.nbytes // whole
                if piece is not pieces[0]:
                    weights[key] = pieces[0].name

    found = []
    names: dict[tuple[str, int | None], tuple[int, str]] = {}
    for rank in range(len(checkpoint.parts)):
        reader = CheckpointReader(parts, checkpoint, rank) if rank else first
        for entry, node in reader.state.items():
            for name, stored_as in tree.tensors(node):
                key = stored_as, rank if (stored_as, rank) in written else None
                lowest, first_name = names.setdefault(key, (rank, name))
                if lowest == rank:
                    tied_to = first_name if first_name != name else None
                    piece, stored = reader.tensor(stored_as), 0 if tied_to else written[key]
                    found.append(
                        Tensor(name, entry, reader, piece, stored, tied_to, weights.get(key))
                    )
    return found
