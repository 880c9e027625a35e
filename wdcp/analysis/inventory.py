"""Every tensor of a checkpoint, on whichever rank, from the indexes alone."""

from collections import Counter
from dataclasses import dataclass

from wdcp.format import tree
from wdcp.format.part import Piece
from wdcp.reader.checkpoint import CheckpointReader


@dataclass(frozen=True)
class Tensor:
    """One name in the state. What ranks share belongs to the lowest of them."""

    name: str
    entry: str
    holder: CheckpointReader
    # The whole tensor, under the name that it is stored by.
    piece: Piece
    # Its part of what this save wrote. Tensors that are coded together divide that by size.
    stored_bytes: int
    tied_to: str | None
    # The weight that it is coded with, as an optimizer's moment or a moving average is.
    weight: str | None

    @property
    def rank(self) -> int:
        return self.holder.rank


def inventory(first: CheckpointReader) -> list[Tensor]:
    """Rank by rank, in the order of the state."""
    reader, checkpoint = first.reader, first.checkpoint
    # A stored tensor is known by its name, and by its rank unless it is shared.
    written: Counter[tuple[str, int | None]] = Counter()
    weights: dict[tuple[str, int | None], str] = {}
    for rank, part in enumerate(checkpoint.parts):
        for pieces, chunks in reader.open(part).bundles.items():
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
        holder = CheckpointReader(reader, checkpoint, rank) if rank else first
        for entry, node in holder.state.items():
            for name, stored_as in tree.tensors(node):
                key = stored_as, rank if (stored_as, rank) in written else None
                lowest, first_name = names.setdefault(key, (rank, name))
                if lowest == rank:
                    tied_to = first_name if first_name != name else None
                    piece, stored = holder.tensor(stored_as), 0 if tied_to else written[key]
                    found.append(
                        Tensor(name, entry, holder, piece, stored, tied_to, weights.get(key))
                    )
    return found
