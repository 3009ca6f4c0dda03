"""Find a tokenizer's files, in a folder or on Hugging Face."""

import re
import threading
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path

from backstay.records.problem import Problem

HUB_WAIT_S = 60

VOCABULARY = "tokenizer.json"
SETTINGS = "tokenizer_config.json"
SPECIAL_TOKENS = "special_tokens_map.json"
PROCESSOR_TEMPLATE = "chat_template.json"
TEMPLATES = {
    "default": "chat_template.jinja",
    "tool_use": "additional_chat_templates/tool_use.jinja",
}

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)


def locate(name_or_folder: str) -> Path:
    """The path of its tokenizer.json. Whatever else it has lies beside that."""
    try:
        path = Path(name_or_folder).expanduser()
        for candidate in (path / VOCABULARY, path):
            if name_or_folder and candidate.is_file():
                return candidate
        is_folder = bool(name_or_folder) and path.is_dir()
    except (OSError, RuntimeError) as error:
        raise Problem(f"Cannot read the tokenizer {name_or_folder!r}: {error}") from error
    if is_folder:
        raise Problem(
            f"The folder {name_or_folder!r} has no {VOCABULARY}. Name the model's own folder, "
            "or leave `tokenizer` out so that the engine counts."
        )
    if not _HUB_NAME.fullmatch(name_or_folder) or name_or_folder.endswith(".json"):
        raise Problem(
            f"The tokenizer {name_or_folder!r} does not exist. Name a folder, a {VOCABULARY} "
            "file, or a Hugging Face model as ORG/NAME."
        )
    return _from_hub(name_or_folder)


def _from_hub(name: str) -> Path:
    # The hub's client retries for minutes and cannot be cancelled, so it gets a thread to leave.
    fetched: Future[Path] = Future()

    def fetch() -> None:
        try:
            fetched.set_result(_download(name, offline=False))
        except Exception as error:  # the hub's errors and its HTTP client's share no base
            fetched.set_exception(error)

    threading.Thread(target=fetch, name="tokenizer download", daemon=True).start()
    try:
        return fetched.result(HUB_WAIT_S)
    except Exception as error:
        with suppress(Exception):
            return _download(name, offline=True)
        cause = type(error).__name__ if fetched.done() else f"no answer in {HUB_WAIT_S} s"
        raise Problem(
            f"The tokenizer {name!r} is not a folder here, and its {VOCABULARY} could not be "
            f"fetched from huggingface.co ({cause}). Check the name, set HF_TOKEN if the model "
            "is gated, or name a folder that holds the file."
        ) from error


def _download(name: str, *, offline: bool) -> Path:
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError

    vocabulary = Path(hf_hub_download(name, VOCABULARY, local_files_only=offline))
    if not offline:
        for file in (SETTINGS, SPECIAL_TOKENS, PROCESSOR_TEMPLATE, *TEMPLATES.values()):
            with suppress(EntryNotFoundError):
                hf_hub_download(name, file)
    return vocabulary
