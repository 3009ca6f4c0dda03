"""Prompts of a given length in tokens, which share exactly the blocks that a trace says."""

import hashlib
import itertools

from backstay.sim.traces import BLOCK_TOKENS, TraceRequest

# With a space before it, each is one token in ordinary tokenizers. One byte picks one word.
_TEXT = """
the and for are but not you all any can had her was one our out day get has him his how man new
now old see two way who boy did its let put say she too use air add age ago arm art ask bad bag bar
bed big bit box bus buy car cat cup cut dog dry eat egg end eye far few fit fly fun gas hat hit hot
ice job key law lay leg lot low map may mix net off oil own pay per red row run sea set sit six sky
son sun tax tea ten top try war why win yes yet that with have this will your from they know want
been good much some time very when come here just like long make many more only over such take than
them well were back best bird blue boat body book both call care case city cold cost dark deep door
down draw each east easy even face fact fall farm fast feel find fine fire fish five food foot form
four free full game girl give gold grow hair half hand hard head hear heat help high hold home hope
hour idea keep kind king lake land last late lead left life line list live look love main mean mind
moon most move name near need next note once open page part past plan play rain read real rest road
rock room rule safe same ship show side size slow snow song soon star stay
"""
WORDS = [f" {word}" for word in _TEXT.split()]


class Prompts:
    """Another seed gives other text, so that one replay finds nothing of another's in a cache."""

    def __init__(self, seed: int) -> None:
        self._seed = seed
        self._unique = itertools.count()

    def text(self, request: TraceRequest) -> str:
        tokens = max(request.input_tokens, 1)
        blocks = request.blocks[: tokens // BLOCK_TOKENS + 1]
        picks = b"".join(self._picks(f"block {block}", BLOCK_TOKENS) for block in blocks)[:tokens]
        picks += self._picks(f"unique {next(self._unique)}", tokens - len(picks))
        return "".join([WORDS[pick] for pick in picks])

    def _picks(self, name: str, count: int) -> bytes:
        return hashlib.shake_128(f"{self._seed} {name}".encode()).digest(count)
