"""Make a Config from a file and `serve`'s flags, or say everything that is wrong with them."""

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import ValidationError

from backstay.config.crosschecks import cross_faults
from backstay.config.document import read_document
from backstay.config.faults import Fault, Origins, Place
from backstay.config.schema import Config
from backstay.config.shape import Shaper, absolute

_NO_REPLICAS = (
    "there are no replicas; pass --replica http://127.0.0.1:8000 to serve, "
    "or list them under `replicas:` in the config"
)
# Pydantic's own messages give no mend. Like these, they never quote the value.
_TEXTS = {
    "missing": "this key is required; add it",
    "too_short": "the list is empty; add an item",
    "value_error": "this value cannot be used; {error}",
    "literal_error": "this is not one of the choices; write {expected}",
    "bool_parsing": "this is not a switch; write true or false",
    "int_parsing": "this is not a whole number; write digits alone, such as 4096",
    "float_parsing": "this is not a number; write one such as 2 or 0.5",
    "finite_number": "this is not a finite number; write one such as 2 or 0.5",
    "greater_than": "this is too small; write more than {gt:g}, or leave the key out",
    "greater_than_equal": "this is too small; write at least {ge:g}",
    "less_than_equal": "this is too large; write at most {le:g}",
}


class Loaded(NamedTuple):
    config: Config
    written: frozenset[Place]  # the values that stand in the file itself, with no ${NAME}


def load_config(
    path: Path | None,
    *,
    replicas: Sequence[str] = (),
    listen: str | None = None,
    admin: str | None = None,
    state: Path | None = None,
) -> Config:
    """Read `path` (`-` is standard input). `replicas` add to the file's; other flags override it.

    Raises a Problem with one line for each error.
    """
    flags = {("listen",): listen, ("admin", "listen"): admin, ("state",): state}
    return _load(path, replicas, {k: v for k, v in flags.items() if v is not None}).config


def load_file(path: Path) -> Loaded:
    return _load(path, (), {})


def _load(path: Path | None, urls: Sequence[str], flags: dict[Any, str | Path]) -> Loaded:
    origins = Origins()
    # Standard input and pipes have no folder of their own.
    on_disk = path and path != Path("-") and os.path.isfile(path) and path.parent != Path("/dev")
    folder = path.absolute().parent if path and on_disk else Path.cwd()
    shaper = Shaper(origins, folder)
    data: dict[str, Any] = {}
    if path:
        origins.file = "<stdin>" if path == Path("-") else str(path)
        if root := read_document(path, origins):
            data = shaper.shape(root)
        elif not urls:
            raise origins.problem([Fault((), f"the file is empty, so {_NO_REPLICAS}")])
    _apply_flags(data, origins, urls, flags)

    # A value that a flag replaces is not used, so it need not be readable.
    faults = [fault for fault in shaper.faults if fault.place not in flags or fault.line]
    faults += _schema_faults(data, faults)
    broken = {fault.place[0] for fault in faults if fault.place}
    config = _tidy(_sound_part(data, broken), folder)
    faults += cross_faults(config, origins, broken)
    if faults:
        raise origins.problem(faults)
    return Loaded(config, frozenset(shaper.written))


def _apply_flags(
    data: dict[str, Any], origins: Origins, urls: Sequence[str], flags: dict[Any, str | Path]
) -> None:
    for place, value in flags.items():
        origins.flags[place] = f"--{place[0]}"
        if len(place) == 1:
            data[place[0]] = value
        else:
            data[place[0]] = (data.get(place[0]) or {}) | {place[1]: value}
    if ("state",) in flags or "state" not in data:
        state = flags.get(("state",), Config.model_fields["state"].default)
        data["state"] = absolute(state, Path.cwd())
    for number, url in enumerate(urls, 1):
        replicas = data["replicas"] = data.get("replicas") or []
        # By number, since a URL may hold a password.
        flag = f"--replica number {number}" if len(urls) > 1 else "--replica"
        origins.flags["replicas", len(replicas)] = flag
        replicas.append({"url": url})


def _schema_faults(data: dict[str, Any], known: list[Fault]) -> list[Fault]:
    try:
        # Child processes get the config as JSON, so what cannot make that trip is refused here.
        Config.model_validate_json(Config.model_validate(data).model_dump_json())
    except ValidationError as error:
        return list(_translate(error, known))
    return []


def _translate(error: ValidationError, known: list[Fault]) -> Iterator[Fault]:
    unusable = {fault.place for fault in known if not fault.line}
    # A required key that is only misspelt has been reported once already.
    meant = {(fault.place[:-1], fault.text.rpartition(" ")[2]) for fault in known}
    for detail in error.errors(include_input=False, include_url=False):
        kind, location = detail["type"], detail["loc"]
        if location[-1] in ("bool", "int"):
            continue  # the other half of "a list or a switch", or of "a list or a count"
        place = tuple(step for step in location if not str(step).startswith(("[key]", "list[")))
        if place in unusable or (kind == "missing" and (place[:-1], f"{place[-1]}?") in meant):
            continue
        if place == ("replicas",) and kind in ("missing", "too_short"):
            yield Fault((), _NO_REPLICAS)
        elif kind in _TEXTS:
            yield Fault(place, _TEXTS[kind].format(**detail.get("ctx", {})))
        else:
            yield Fault(place, f"this value cannot be used; {detail['msg'].lower()}")


def _sound_part(data: dict[str, Any], broken: set[str | int]) -> Config:
    """The config less its broken keys, so that one run also finds the clashes among the rest."""
    sound = {key: value for key, value in data.items() if key not in broken}
    if not sound.get("replicas"):
        broken.add("replicas")
        sound["replicas"] = [{"url": "http://unchecked.invalid"}]
    return Config.model_validate(sound)


def _tidy(config: Config, folder: Path) -> Config:
    """Give tokenizer folders, hashed keys and origins the one form that the gateway expects."""
    models = dict(config.models)
    for name, model in models.items():
        if source := model.tokenizer:
            path = absolute(source, folder)
            if source.startswith((".", "~")) or os.path.exists(path):
                models[name] = model.model_copy(update={"tokenizer": str(path)})
    tenants = dict(config.tenants)
    for name, tenant in tenants.items():
        keys = [key.lower() if key[:7].lower() == "sha256:" else key for key in tenant.keys]
        tenants[name] = tenant.model_copy(update={"keys": keys})
    origins = [
        re.sub(r"^(http://.*):80$|^(https://.*):443$", r"\1\2", origin.lower())
        for origin in config.cors.origins
    ]
    cors = config.cors.model_copy(update={"origins": origins})
    return config.model_copy(update={"models": models, "tenants": tenants, "cors": cors})
