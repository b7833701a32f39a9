"""The shipped specs."""

from pathlib import Path

from shardlab.schema.errors import ShardlabError, quoted, suggest


def shipped() -> dict[str, Path]:
    return {path.stem: path for path in sorted(Path(__file__).parent.glob("*.yaml"))}


def locate(spec: str | Path) -> Path:
    """A file of that name wins over a shipped model."""
    path, models = Path(spec), shipped()
    if str(spec) in models and not path.is_file():
        return models[str(spec)]
    if str(spec) == path.stem and not path.exists():
        hint = suggest(str(spec), models) or "`shardlab models` lists them"
        raise ShardlabError(f"{quoted(str(spec))} is neither a file nor a shipped model", hint=hint)
    return path
