"""Find llama.cpp's server, and build the command that runs it on loopback."""

import os
import shutil
from pathlib import Path

from backstay.records.problem import Problem

_VARIABLE = "BACKSTAY_LLAMA_SERVER"


def find_server() -> Path:
    chosen = os.environ.get(_VARIABLE)
    if found := shutil.which(os.path.expanduser(chosen or "llama-server")):
        return Path(found).absolute()
    if chosen:
        raise Problem(
            f"{_VARIABLE} is {chosen!r}, which is not a program. "
            "Set it to the llama-server file itself, or unset it to search PATH."
        )
    raise Problem(
        "llama-server is not on PATH. Install llama.cpp (`conda install -c conda-forge llama.cpp` "
        f"or `brew install llama.cpp`), or set {_VARIABLE} to your own build of it."
    )


def command(
    server: Path,
    model: Path,
    *,
    port: int,
    alias: str = "smol",
    slots: int = 2,
    context_tokens: int = 4096,
    threads: int = 1,
) -> list[str]:
    """`context_tokens` is split evenly between the slots, as llama.cpp does with `--ctx-size`."""
    return [
        str(server),
        *("--model", str(model), "--alias", alias),
        *("--host", "127.0.0.1", "--port", str(port)),
        *("--parallel", str(slots), "--ctx-size", str(context_tokens)),
        *("--threads", str(threads)),
        *("--metrics", "--slots", "--jinja", "--no-webui"),
    ]
