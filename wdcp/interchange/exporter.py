"""Writes some or all of a checkpoint in the formats of other tools."""

import json
import logging
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from msgspec import structs

from wdcp.analysis.inventory import inventory
from wdcp.codec.workers import Workers
from wdcp.errors import UsageError
from wdcp.format import tree
from wdcp.format.dtypes import ITEM_BYTES, Words
from wdcp.format.part import Piece
from wdcp.interchange.formats import lora, safetensors
from wdcp.interchange.formats.weights import INDEX
from wdcp.interchange.selection import pick
from wdcp.reader import casting
from wdcp.reader.checkpoint import CheckpointReader, Progress
from wdcp.training.adapters import adapter
from wdcp.training.restore.unflatten import unflatten

logger = logging.getLogger("wdcp")


class Export:
    def __init__(
        self,
        reader: CheckpointReader,
        only: Sequence[str],
        dtype: str | None,
        workers: Workers,
        progress: Progress,
    ) -> None:
        self.picked = pick(reader.state, only)
        self._reader, self.dtype = reader, dtype
        self._workers, self._progress = workers, progress
        self._overflowed: set[str] = set()
        self._quantized = casting.quantized_parts(self.picked.node)

    def values(self, *, allow_pickle: bool) -> Any:
        """Decode the selected values into memory."""
        adapter("torch")  # Says what to install, if torch is missing.
        wanted = dict.fromkeys(stored for _, stored in self.picked.tensors())
        arrays = self._reader.arrays(wanted, self._workers, self._progress)
        # NumPy has no bfloat16.
        kept = _numpy_arrays(self.picked.node) if self.dtype == "bfloat16" else ()
        for name in wanted.keys() - kept:
            arrays[name] = self._tensor(name), self._cast(name, arrays[name][1])
        self._warn_of_overflow()
        return unflatten(self.picked.node, arrays, allow_pickle=allow_pickle)

    def write_file(self, path: Path) -> None:
        self._write({path: self._names()})

    def write_shards(
        self, folder: Path, max_bytes: int, peft_config: Mapping[str, Any], embeddings: bool | None
    ) -> None:
        """Write the safetensors files that `from_pretrained` looks for."""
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
                folder / f"model-{number:05}-of-{len(shards):05}.safetensors": {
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
        trained = {tensor.weight for tensor in inventory(self._reader) if tensor.weight}
        if not self.picked.root or not (kept := lora.adapter_of(names, trained)):
            return {}
        if embeddings is None:
            shapes = {name: self._tensor(stored).shape for name, stored in names.items()}
            embeddings = lora.needs_embeddings(shapes, lora.base_vocabulary(peft_config))
        return lora.embeddings_of(names) | kept if embeddings else kept

    def _names(self) -> dict[str, str]:
        """Map exported names to stored ones. A tied tensor is written once for each name."""
        pairs = self.picked.tensors()
        if not pairs or len(names := dict(pairs)) < len(pairs):
            problem = "two tensors of one name" if pairs else "no tensor"
            raise UsageError(f"That is {problem}, which safetensors cannot hold. Restore to .pt.")
        return names

    def _write(self, files: Mapping[Path, Mapping[str, str]]) -> None:
        checkpoint = self._reader.checkpoint
        metadata = {"format": "pt", "step": str(checkpoint.step)}
        if not checkpoint.exact:
            metadata["tolerance"] = str(checkpoint.tolerance)
        places: dict[str, list[tuple[Path, int]]] = defaultdict(list)
        for path, names in files.items():
            tensors = {name: self._tensor(stored) for name, stored in names.items()}
            for name, position in safetensors.begin(path, tensors, metadata).items():
                places[names[name]].append((path, position))

        def put(name: str, at: int, words: Words) -> None:
            elements = at * words.itemsize // ITEM_BYTES[self._reader.tensor(name).dtype]
            offset, words = elements * ITEM_BYTES[self._tensor(name).dtype], self._cast(name, words)
            for path, position in places[name]:
                safetensors.put(path, position + offset, words)

        self._reader.stream(dict.fromkeys(places), put, self._workers, self._progress)
        self._warn_of_overflow()

    def _tensor(self, name: str) -> Piece:
        tensor = self._reader.tensor(name)
        if self.dtype and casting.is_castable(tensor) and name not in self._quantized:
            return structs.replace(tensor, dtype=self.dtype)
        return tensor

    def _cast(self, name: str, words: Words) -> Words:
        old, new = self._reader.tensor(name).dtype, self._tensor(name).dtype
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
