"""Judges what one caller has so far: it must be the start of an answer that one version gives."""

import json
import re
from collections import defaultdict
from dataclasses import replace

import msgspec

from backstay.sim.bodies import ChatBody
from backstay.sim.language import Kind, Style, Tool, Writer
from backstay.sim.template import render
from backstay.sim.tokenizer import THINK_END, THINK_START, split
from tests.support.judge import SCHEMA, Heard, hear
from tests.support.virtual_loop import current_process

TAG = re.compile(r"#(\d+)#")


class Writings:
    """Gives each version weights of its own, and keeps what the engines wrote for each request."""

    def __init__(self):
        self.versions = {}  # by process
        self.by_number = defaultdict(list)

    def writer(self, prompt, style, seed):
        writer = _Writer(prompt, replace(style, weights=self.versions[current_process()]), seed)
        if tag := TAG.search(prompt):
            self.by_number[int(tag[1])].append(writer)
        return writer


class _Writer(Writer):
    def __init__(self, *args):
        super().__init__(*args)
        self.wrote = defaultdict(str)
        self.was_wrong = False

    def next(self, fault="", drift=0):
        self.was_wrong |= fault in ("wrong", "garbage")
        token = super().next(fault, drift)
        self.wrote[token.kind] += token.text
        return token


class Hearing:
    def __init__(self, ask, settings, writings, most_tokens):
        self.heard = Heard()
        self.is_done = False  # it has had `[DONE]`, or a whole plain answer
        self.code = ""  # of its error
        self.versions = sorted(set(writings.versions.values()))  # that could have said it
        self._ask, self._writers = ask, writings.by_number[ask.number]
        self.most_tokens = min(
            filter(None, [most_tokens, ask.fields.get("max_tokens")]), default=None
        )
        self._said = render(msgspec.convert(ask.body(), ChatBody), "vllm").text
        self.prompt_tokens = len(split(self._said))
        self._read_bytes = 0
        self._tokens = []
        self._style = Style(
            answer_tokens=settings["answer_tokens"],
            reasoning_tokens=settings["reasoning_tokens"] * (ask.kind == "reasoning"),
            top_logprobs=4 if ask.fields.get("temperature", 1) else 0,
            tools=(Tool("f", SCHEMA),) if ask.kind == "tool call" else (),
        )

    @property
    def was_miswritten(self):
        """An engine itself wrote wrongly, which no gateway can mend afterwards."""
        return any(writer.was_wrong for writer in self._writers)

    def read_stream(self, body):
        heard = self.heard
        while (end := body.find(b"\n\n", self._read_bytes)) >= 0:
            event, self._read_bytes = body[self._read_bytes : end].decode(), end + 2
            if event.startswith(":"):
                continue
            assert not self.is_done, f"text: an event follows [DONE]: {event}"
            if event == "data: [DONE]":
                self.is_done = True
                continue
            assert event.startswith("data: {"), f"text: this is no event: {event}"
            assert not heard.error, f"text: an event follows the error: {event}"
            new = hear(event)
            has_output = new.text or new.reasoning or new.arguments
            assert not (has_output and heard.finishes), "text: output follows the finish"
            heard.text += new.text
            heard.reasoning += new.reasoning
            heard.arguments += new.arguments
            heard.roles += new.roles
            heard.ids |= new.ids
            heard.finishes += new.finishes
            heard.usage, heard.error = new.usage or heard.usage, new.error
            if new.error:
                self.code = json.loads(event[6:])["error"]["code"]
            counts = heard.roles, len(heard.ids), len(heard.finishes)
            assert max(counts) <= 1, f"text: roles, ids and finishes number {counts}"
            if has_output:
                self._judge()

    def read_plain(self, whole):
        if "choices" not in whole:
            error = whole.get("error", whole)
            self.heard.error, self.code = error["message"], error.get("code")
            return
        (choice,) = whole["choices"]
        choice["delta"] = choice.pop("message")
        self.heard, self.is_done = hear("data: " + json.dumps(whole)), True
        self._judge()

    def check_ending(self, body):
        heard = self.heard
        assert self._read_bytes in (0, len(body)), "silence: it ends in half an event"
        if heard.error:
            return
        assert self.is_done and heard.finishes and heard.roles, "silence: no finish and no error"
        if self.was_miswritten:
            return
        kind, tokens = self._ask.kind, len(self._tokens)
        if heard.finishes == ["length"]:
            assert self.most_tokens, "text: it was cut short, with no limit"
            is_short = kind == "text" and tokens < self.most_tokens
            assert not is_short, f"text: cut at {tokens} tokens of {self.most_tokens}"
            return
        assert heard.finishes == ["tool_calls" if kind == "tool call" else "stop"], heard.finishes
        if kind in ("JSON", "tool call"):
            whole = self._written_whole()
            assert (heard.arguments or heard.text) in whole, f"text: half a {kind}: {heard}"
        if kind != "JSON":
            last = Kind.CALL if kind == "tool call" else Kind.END
            assert any(self._next(v).kind is last for v in self.versions), f"text: short: {heard}"
        if kind == "text" and heard.usage:
            counted = heard.usage["prompt_tokens"], heard.usage["completion_tokens"] - 1
            assert counted == (self.prompt_tokens, tokens), f"text: usage is {heard.usage}"

    def _written_whole(self):
        kind = Kind.CONTENT if self._ask.kind == "JSON" else Kind.ARGUMENTS
        return [writer.wrote[kind] for writer in self._writers if Kind.END in writer.wrote]

    def _judge(self):
        if self.was_miswritten:
            return
        heard, is_json = self.heard, self._ask.kind == "JSON"
        # A grammar's output does not follow from the text before it, so it is looked up.
        kind, text = (Kind.CONTENT, heard.text) if is_json else (Kind.ARGUMENTS, heard.arguments)
        written = [writer.wrote[kind] for writer in self._writers]
        assert any(own.startswith(text) for own in written), f"text: no engine wrote {text!r}"
        if is_json:
            self._tokens = split(text)
            self.versions = [
                version
                for version in self.versions
                for own, writer in zip(written, self._writers, strict=True)
                if own.startswith(text) and writer._style.weights == version
            ]
            self.versions = sorted(set(self.versions))
        else:
            self._follow(heard)
        shown = len(self._tokens) - (THINK_START in self._tokens) - (THINK_END in self._tokens)
        assert shown <= (self.most_tokens or shown), f"limit: {shown} tokens of {self.most_tokens}"

    def _follow(self, heard):
        tokens = split(heard.text)
        if self._ask.kind == "reasoning":
            thought = [THINK_START, *split(heard.reasoning)] if heard.reasoning else []
            tokens = [*thought, THINK_END, *tokens] if tokens else thought
        else:
            assert not heard.reasoning, "text: reasoning that was not asked for"
        assert tokens[: len(self._tokens)] == self._tokens, f"text: out of order: {heard}"
        for text in tokens[len(self._tokens) :]:
            self.versions = [v for v in self.versions if _may_be(self._next(v), text)]
            assert self.versions, f"text: {text!r} cannot follow {''.join(self._tokens)!r}"
            self._said += text
            self._tokens.append(text)

    def _next(self, version):
        return Writer(self._said, replace(self._style, weights=version)).next()


def _may_be(token, text):
    return text == token.text or text in dict(token.top)
