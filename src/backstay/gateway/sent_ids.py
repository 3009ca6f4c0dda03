"""The token ids of what a completion's caller has been sent, as an engine vouches for them."""

from msgspec import Struct

from backstay.engines.counting import post
from backstay.gateway.fleet import Link
from backstay.wire.transcript import Transcript


class _Tokens(Struct):
    tokens: list[int]


class _Text(Struct):
    prompt: str


async def find(link: Link, model: str, transcript: Transcript) -> list[int] | None:
    """The stream's own ids if it carries them, and otherwise its text's. Raises OSError."""
    text, ids, fetch = transcript.text("content"), transcript.ids, link.pool.fetch
    if ids is not None:
        # Ids run ahead of the text while it may be a stop string, or is half a character.
        sent = ids.sent.tolist()
        spelt = await post(fetch, "/detokenize", {"model": model, "tokens": sent}, _Text)
        # By themselves, some tokenizers' ids lose the space that they begin with.
        is_level = spelt is not None and spelt.prompt in (text, text.removeprefix(" "))
        return sent if ids.is_whole and is_level else None
    if link.engine == "llamacpp":
        path, body = "/tokenize?autoload=false", {"content": text, "add_special": False}
    else:
        path, body = "/tokenize", {"prompt": text, "add_special_tokens": False}
    found = await post(fetch, path, {"model": model, **body}, _Tokens)
    return found.tokens if found else None
