"""The flags of `wdcp restore` and `wdcp follow` that say what to write, and the writing of it."""

import json
from contextlib import AbstractContextManager
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

import typer

from wdcp import flags
from wdcp.cli.atomic import atomic_file, atomic_folder
from wdcp.errors import UsageError
from wdcp.sizes import parse_size

if TYPE_CHECKING:
    from wdcp.interchange.exporter import Export

Kind = Literal["pt", "safetensors", "shards", "dcp", "raw"]

_FILES: dict[str, Kind] = {".pt": "pt", ".pth": "pt", ".safetensors": "safetensors"}
# People also give these names to folders, so they mean a file only if nothing says otherwise.
_USUALLY_FILES: dict[str, Kind] = {
    **dict.fromkeys((".ckpt", ".bin", ".pth.tar", ".pt.tar", ".ckpt.tar", ".torch"), "pt"),
    **dict.fromkeys((".sft", ".safetensor"), "safetensors"),
    # The names that XGBoost and LightGBM give their models.
    **dict.fromkeys((".ubj", ".txt"), "raw"),
}
_EXPORTED_FILES = (
    *("model.safetensors", "model.safetensors.index.json", "model-*-of-*.safetensors"),
    *("adapter_model.safetensors", ".metadata", "__*.distcp"),
)


class Format(StrEnum):
    safetensors = "safetensors"
    dcp = "dcp"
    pt = "pt"
    raw = "raw"


_KINDS: dict[Format, Kind] = {
    Format.safetensors: "shards",
    Format.dcp: "dcp",
    Format.pt: "pt",
    Format.raw: "raw",
}


def _parse_dtype(text: str) -> str:
    from wdcp.reader.casting import as_dtype

    return as_dtype(text)


Output = Annotated[
    str | None,
    typer.Option(
        "--output", "-o", metavar="OUT", help="A .pt, .safetensors, .ubj, .txt or folder path."
    ),
]
Only = Annotated[
    list[str] | None,
    typer.Option(metavar="NAME", help="An entry, a dotted name or a pattern. Can be repeated."),
]
CastTo = Annotated[
    str | None,
    typer.Option(
        metavar="TYPE", parser=flags.parser(_parse_dtype), help="Cast floats to fp32, fp16 or bf16."
    ),
]
InFormat = Annotated[
    Format | None, typer.Option("--format", help="If the name of OUT does not tell.")
]
MaxShardSize = Annotated[
    str | None, typer.Option(metavar="SIZE", help="Of a folder's safetensors; 5GB by default.")
]
Config = Annotated[
    Path | None,
    typer.Option(metavar="PATH", parser=flags.path, help="A config.json to put in the folder."),
]
Embeddings = Annotated[
    bool | None,
    typer.Option(help="Whether a LoRA adapter holds the embeddings. By default, as in PEFT."),
]
Rank = Annotated[int, typer.Option(min=0, help="Whose per-rank state to write.")]
Force = Annotated[bool, typer.Option("--force", help="Overwrite OUT.")]


@dataclass(frozen=True)
class Target:
    path: Path
    kind: Kind
    shard_bytes: int
    # The contents of each JSON file that goes into the folder.
    configs: dict[str, dict[str, Any]]
    embeddings: bool | None

    @classmethod
    def parse(
        cls,
        output: str | None,
        chosen: Format | None,
        shard_size: str | None,
        config: Path | None,
        embeddings: bool | None,
    ) -> Self:
        path = flags.local_file("-o", output or "", "To start a run elsewhere, use `wdcp copy`.")
        kind = _kind(output or "", path, chosen)
        if kind != "shards" and (shard_size or config or embeddings is not None):
            raise UsageError(
                "--max-shard-size, --config and --embeddings are for a folder of safetensors."
            )
        shard_bytes = parse_size("--max-shard-size", shard_size or "5GB", least=1)
        return cls(path, kind, shard_bytes, _configs(config) if config else {}, embeddings)

    @property
    def holds_model_alone(self) -> bool:
        """Whether the model is selected by default. `from_pretrained` ignores prefixed names."""
        return self.kind in ("shards", "raw")

    def atomic_output(self, force: bool) -> AbstractContextManager[Path]:
        if self.kind not in ("shards", "dcp"):
            return atomic_file(self.path, force)
        return atomic_folder(self.path, force, (*_EXPORTED_FILES, *self.configs))

    def write(
        self, export: "Export", path: Path, *, allow_pickle: bool, shard_prefix: str = "model"
    ) -> int:
        """Write to a temporary file or folder, and return the number of bytes written."""
        from wdcp.interchange.formats import torch_files

        if self.kind == "safetensors":
            export.write_file(path)
        elif self.kind == "shards":
            peft_config = self.configs.get("adapter_config.json", {})
            export.write_shards(path, self.shard_bytes, peft_config, self.embeddings, shard_prefix)
            for name, config in self.configs.items():
                # Set the config's dtype too, or `from_pretrained` would cast the weights back.
                cast = {key: export.dtype or config[key] for key in _dtype_keys(config)}
                (path / name).write_text(json.dumps(config | cast, indent=2))
        elif self.kind == "raw":
            path.write_bytes(export.raw_bytes())
        elif self.kind == "pt":
            torch_files.save(export.values(allow_pickle=allow_pickle), path)
        else:
            state = export.values(allow_pickle=allow_pickle)
            from wdcp.interchange.formats import dcp

            dcp.write(state, path)
        return sum(file.stat().st_size for file in (path.iterdir() if path.is_dir() else [path]))


def _kind(output: str, path: Path, chosen: Format | None) -> Kind:
    is_folder = output.endswith("/")
    if (kind := _FILES.get(path.suffix.lower())) and not is_folder:
        if chosen and chosen != kind:
            files = {Format.pt: "a .pt file", Format.raw: "a file of another kind, such as .ubj"}
            writes = files.get(chosen, "a folder, as in -o export/")
            raise UsageError(f"--format {chosen} writes {writes}. Name one, or leave it out.")
        return kind
    if output and chosen:
        return _KINDS[chosen]
    if output and (is_folder or path.is_dir() or not path.suffix):
        return "shards"
    for ending, kind in _USUALLY_FILES.items():
        if path.name.lower().endswith(ending):
            return kind
    raise UsageError(
        "Name a .pt or .safetensors file to write, as in -o checkpoint.pt, or a folder, as in "
        "-o export/. XGBoost's model goes in a .ubj file, and LightGBM's in a .txt file. With "
        "--format pt or raw, a file may have any name."
    )


def _configs(path: Path) -> dict[str, dict[str, Any]]:
    from wdcp.interchange.formats.weights import read_json

    if path.is_dir():
        adapter = path / "adapter_config.json"
        path = adapter if adapter.exists() else path / "config.json"
    try:
        config = read_json(path, dict[str, Any])
    except OSError as error:
        raise UsageError(
            f"Cannot read {path}: {error.strerror}. Give --config the model's config.json, which "
            "model.config.save_pretrained(folder) writes."
        ) from error
    return {"adapter_config.json" if "peft_type" in config else "config.json": config}


def _dtype_keys(config: dict[str, Any]) -> list[str]:
    return [key for key in ("dtype", "torch_dtype") if key in config]
