"""Options from a TOML file, under those that were given directly."""

import keyword
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

from onnxq.errors import InputError, brief, nearest
from onnxq.files import check_version, read_text
from onnxq.options.base import Options, flag_name
from onnxq.options.commands import COMMANDS

Chosen = TypeVar("Chosen", bound=Options)
_VERSION = 1
_PATHS = ("FILE", "DIR", "DATA")
# Left in a config, update_baseline would let any model pass, and then be the model to match.
# A config may also come with a downloaded model, so it names no code to run.
_DIRECT_ONLY = {"config", "json", "update_baseline", "transform", "metric"}


def resolve(kind: type[Chosen], given: Mapping[str, Any]) -> Chosen:
    """None counts as not given."""
    direct = {name: value for name, value in given.items() if value is not None}
    config = Options.checked({"config": direct.get("config")}).config
    if config is None:
        return kind.checked(direct)
    shared, own = _from_file(config, kind)
    configured = shared | own
    beaten = direct.keys() | kind.displaced(direct.keys(), configured.keys())
    kept = {name: value for name, value in configured.items() if name not in beaten}
    return kind.checked(
        {name: _located(value, kind.metavar(name), config) for name, value in kept.items()}
        | direct,
        {name: _origin(name, config, name not in own) for name in kept},
    )


def _origin(name: str, path: Path, shared: bool) -> str:
    source = f"{flag_name(name)} comes from the config {path}"
    if not shared or sum(name in c.options.model_fields for c in COMMANDS.values()) == 1:
        return f"{source}."
    return (
        f"{source}, whose top serves every command: if it is meant for another one, move it "
        "under a line [COMMAND] with that command's name."
    )


def _located(value: Any, metavar: str, config: Path) -> Any:
    """Paths start from the config's folder."""
    if metavar not in _PATHS or not isinstance(value, str):
        return value
    # A Path would lose the slash that tells a folder from a file.
    return f"{config.parent / value}/" if value.endswith("/") else config.parent / value


def _from_file(path: Path, kind: type[Options]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The top-level keys that the command has, and those of its own table."""
    try:
        table = tomllib.loads(read_text(path, "config"))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise InputError(f"The config {path} is not valid TOML: {brief(error)}.") from error
    check_version(f"The config {path}", table.pop("version", _VERSION), _VERSION)
    sections = {key: table.pop(key) for key in list(table) if isinstance(table[key], dict)}
    shared = _known(
        table, {name for c in COMMANDS.values() for name in c.options.model_fields}, path
    )
    own: dict[str, Any] = {}
    for name, section in sections.items():
        if name not in COMMANDS:
            raise InputError(
                f"The config {path} has a table [{name}], which is no "
                f"command.{nearest(name, COMMANDS)}"
            )
        found = _known(section, set(COMMANDS[name].options.model_fields), path)
        own |= found if COMMANDS[name].options is kind else {}
    return {name: value for name, value in shared.items() if name in kind.model_fields}, own


def _known(table: Mapping[str, Any], fields: set[str], path: Path) -> dict[str, Any]:
    found = {}
    for key, value in table.items():
        name = key.replace("-", "_") + "_" * keyword.iskeyword(key)
        if name in _DIRECT_ONLY:
            raise InputError(
                f"The config {path} cannot hold {key!r}. Type {flag_name(name)} in the command."
            )
        if name not in fields:
            hint = nearest(name, sorted(fields - _DIRECT_ONLY))
            raise InputError(f"The config {path} has the unknown key {key!r}.{hint}")
        if name in found:
            raise InputError(f"The config {path} gives {key!r} twice. Remove one.")
        found[name] = value
    return found
