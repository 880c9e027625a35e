"""Writes some or all of a checkpoint in the formats of other tools."""

import json
import logging
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from msgspec import structs

from wdcp.errors import UsageError
from wdcp.format import large, patterns, tree
from wdcp.format.dtypes import ITEM_BYTES, Words
from wdcp.format.part import Piece
from wdcp.interchange.formats import lora, safetensors
from wdcp.interchange.formats.weights import INDEX
from wdcp.interchange.selection import pick
from wdcp.interchange.sources import Source
from wdcp.reader import casting
from wdcp.training.adapters import adapter
from wdcp.training.restore.unflatten import unflatten

logger = logging.getLogger("wdcp")


class Export:
    def __init__(self, source: Source, only: Sequence[str], dtype: str | None) -> None:
        # A dict that is named becomes the root, which needs its keys too.
        within = [*only, *(f"{name}.*" for name in only)]
        self.picked = pick(patterns.unpacked(source.state, within, source.arrays), only)
        self._source, self.dtype = source, dtype
        self._overflowed: set[str] = set()
        self._quantized = casting.quantized_parts(self.picked.node)

    def values(self, *, allow_pickle: bool) -> Any:
        """Decode the selected values into memory."""
        adapter("torch")  # Says what to install, if torch is missing.
        arrays = self._source.arrays(stored for _, stored in self.picked.tensors())
        # NumPy has no bfloat16.
        kept = _numpy_arrays(self.picked.node) if self.dtype == "bfloat16" else ()
        for name in arrays.keys() - kept:
            arrays[name] = self._tensor(name), self._cast(name, arrays[name][1])
        self._warn_of_overflow()
        return unflatten(self.picked.node, arrays, allow_pickle=allow_pickle)

    def raw_bytes(self) -> bytes:
        """Return the one selected value, which must be bytes or text."""
        names, value = [stored for _, stored in self.picked.tensors()], None
        if all(map(large.is_piece, names)):
            value = unflatten(self.picked.node, self._source.arrays(names), allow_pickle=False)
        while isinstance(value, dict) and len(value) == 1:
            (value,) = value.values()
        if not isinstance(value, bytes | bytearray | str):
            raise UsageError(
                "A raw file, such as .ubj or .txt, holds one value that is bytes or text. Name one "
                "with --only, or restore to .pt."
            )
        return value.encode(errors="surrogatepass") if isinstance(value, str) else bytes(value)

    def write_file(self, path: Path) -> None:
        self._write({path: self._names()})

    def write_shards(
        self,
        folder: Path,
        max_bytes: int,
        peft_config: Mapping[str, Any],
        embeddings: bool | None,
        prefix: str,
    ) -> None:
        """Write the files that `from_pretrained` looks for. Shards' names start with `prefix`."""
        names = self._names()
        sizes = {name: self._tensor(stored).nbytes for name, stored in names.items()}
        shards = _shards(sizes, max_bytes)
        if adapter_names := self._adapter(names, peft_config, embeddings):
            # PEFT cannot read a sharded adapter.
            self._write({folder / "adapter_model.safetensors": adapter_names})
        elif len(shards) == 1:
            self.write_file(folder / "model.safetensors")
        else:
            files = {
                folder / f"{prefix}-{number:05}-of-{len(shards):05}.safetensors": {
                    name: names[name] for name in shard
                }
                for number, shard in enumerate(shards, 1)
            }
            self._write(files)
            places = {name: path.name for path, held in files.items() for name in held}
            index = {"metadata": {"total_size": sum(sizes.values())}, "weight_map": places}
            (folder / f"model.safetensors{INDEX}").write_text(json.dumps(index, indent=2))

    def _adapter(
        self, names: dict[str, str], peft_config: Mapping[str, Any], embeddings: bool | None
    ) -> dict[str, str]:
        """Select a PEFT model's adapter, since `from_pretrained` cannot open its full weights."""
        if self.picked.root == "adapter":
            return names
        if not self.picked.root or not (kept := lora.adapter_of(names, self._source.trained)):
            return {}
        if embeddings is None:
            shapes = {name: self._tensor(stored).shape for name, stored in names.items()}
            embeddings = lora.needs_embeddings(shapes, lora.base_vocabulary(peft_config))
        return lora.embeddings_of(names) | kept if embeddings else kept

    def _names(self) -> dict[str, str]:
        """Map exported names to stored ones. A tied tensor is written once for each name."""
        pairs = [pair for pair in self.picked.tensors() if not large.is_piece(pair[1])]
        if not pairs or len(names := dict(pairs)) < len(pairs):
            problem = "two tensors of one name" if pairs else "no tensor"
            raise UsageError(f"That is {problem}, which safetensors cannot hold. Restore to .pt.")
        return names

    def _write(self, files: Mapping[Path, Mapping[str, str]]) -> None:
        metadata = {"format": "pt", **self._source.metadata}
        places: dict[str, list[tuple[Path, int]]] = defaultdict(list)
        for path, names in files.items():
            tensors = {name: self._tensor(stored) for name, stored in names.items()}
            for name, position in safetensors.begin(path, tensors, metadata).items():
                places[names[name]].append((path, position))

        def put(name: str, at: int, words: Words) -> None:
            elements = at * words.itemsize // ITEM_BYTES[self._source.tensor(name).dtype]
            offset, words = elements * ITEM_BYTES[self._tensor(name).dtype], self._cast(name, words)
            for path, position in places[name]:
                safetensors.put(path, position + offset, words)

        self._source.stream(places, put)
        self._warn_of_overflow()

    def _tensor(self, name: str) -> Piece:
        tensor = self._source.tensor(name)
        if self.dtype and casting.is_castable(tensor) and name not in self._quantized:
            return structs.replace(tensor, dtype=self.dtype)
        return tensor

    def _cast(self, name: str, words: Words) -> Words:
        old, new = self._source.tensor(name).dtype, self._tensor(name).dtype
        if old != new:
            words, overflowed = casting.cast(words, old, new)
            if overflowed:
                self._overflowed.add(name)
        return words

    def _warn_of_overflow(self) -> None:
        for name in sorted(self._overflowed):
            logger.warning("Values of %r are too large for %s: now infinite.", name, self.dtype)


def _shards(sizes: Mapping[str, int], max_bytes: int) -> list[list[str]]:
    """Group tensors, in order, into shards of at most `max_bytes`. A larger one goes alone."""
    shards: list[list[str]] = []
    room = 0
    for name, size in sizes.items():
        if size > room or not shards:
            shards.append([])
            room = max_bytes
        shards[-1].append(name)
        room -= size
    return shards


def _numpy_arrays(node: tree.Node) -> set[str]:
    if type(node) is not list:
        return set()
    if node[0] == "numpy.array":
        return {stored for _, stored in tree.tensors(node)}
    return set().union(*map(_numpy_arrays, node[1:]))
