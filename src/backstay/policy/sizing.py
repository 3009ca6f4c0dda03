"""What a prompt's size means: whether to count it exactly, refuse it, and which lane takes it."""

import math
from bisect import bisect_left

from msgspec import Struct

from backstay.config.schema import Limits
from backstay.policy.catalog import Model
from backstay.policy.lanes import Lane
from backstay.policy.limit import Limit
from backstay.policy.ticket import Ticket
from backstay.wire.body import Body
from backstay.wire.refusal import Refusal

# Real counts are within this factor of the estimate, for all but text made to defeat it.
_NEAR = 2


class Size(Struct, gc=False):
    tokens: int  # text and media
    surely: int  # the text is known to be at least this long
    counted_by: str = "estimate"  # or "tokenizer" or "engine"
    exact: bool = False


def estimated(body: Body, model: Model) -> Size:
    estimate = body.estimate
    return Size(estimate.likely + estimate.media * model.image_tokens, estimate.floor)


def counted(body: Body, model: Model, tokens: int, by: str, *, templated: bool) -> Size:
    """The size, given a count of the whole rendered prompt or else of its text alone."""
    estimate = body.estimate
    # A count far too low means that the counter missed something that the engine may read.
    whole = (templated or not estimate.frame) and tokens >= estimate.floor
    text = tokens if whole else max(tokens + estimate.frame, estimate.floor)
    exact = whole and not estimate.media and body.prompts == 1
    total = text + estimate.media * model.image_tokens
    return Size(total, text if whole else estimate.floor, by, exact)


class SizeRules:
    def __init__(self, limits: Limits, lanes: list[Lane]) -> None:
        self._input = Limit("max_input_tokens", limits.max_input_tokens, limits.observe)
        self._output = Limit("max_output_tokens", limits.max_output_tokens, limits.observe)
        self.caps_output = limits.max_output_tokens is not None
        self._output_room = self._output.enforced if self._output.enforced < math.inf else 0
        self._last_lane = lanes[-1].size
        self._borders = [lane.size.value for lane in lanes[:-1]]
        self._most = min(self._input.value, self._last_lane.value)
        self.smallest_limit = min([self._most, *self._borders])
        self.scan_above_bytes = self.smallest_limit

    def note_memory(self, kv_tokens: float) -> None:
        """A prompt that could be a real share of a replica's memory needs a careful estimate."""
        self.scan_above_bytes = min(self.scan_above_bytes, kv_tokens / 16)

    def max_input_tokens(self, model: Model) -> float:
        return min(self._input.enforced, self._last_lane.enforced, model.contexts[-1])

    def rough(self, body: Body, model: Model) -> Size | None:
        """The estimate, or None where a limit lies so near that the prompt must be counted."""
        estimate = body.estimate
        is_small = estimate.ceiling < self.smallest_limit and not estimate.media
        if is_small and estimate.likely * _NEAR + self._output_room < model.contexts[0]:
            return Size(estimate.likely, estimate.floor)
        return None if self._is_near(body, model) else estimated(body, model)

    def _is_near(self, body: Body, model: Model) -> bool:
        estimate = body.estimate
        media = estimate.media * model.image_tokens
        low, high = estimate.floor + media, estimate.likely * _NEAR + media
        # An operator's limit must hold against any text, so only the true ceiling clears it.
        if estimate.ceiling + media > self._most >= low:
            return True
        if low > min(self._input.enforced, self._last_lane.enforced):
            return False
        if body.prompts == 1 and any(
            estimate.floor <= c < high + self._output_room for c in model.contexts
        ):
            return True
        high = min(high, estimate.ceiling + media)
        return any(estimate.likely // _NEAR + media <= border < high for border in self._borders)

    def fits(self, body: Body, model: Model, size: Size, observed: list[str]) -> bool:
        """Only a sure size is held against the context, since the engine checks that too."""
        if size.tokens > self._most and (
            self._input.refuses(size.tokens, observed)
            or self._last_lane.refuses(size.tokens, observed)
        ):
            return False
        return size.surely <= model.contexts[-1] or not _must_fit_whole(body)

    def place(self, ticket: Ticket, body: Body, model: Model, size: Size) -> None:
        """Give a ticket its lane and its route. Raises Refusal."""
        if not self.fits(body, model, size, ticket.observed):
            about = "" if size.exact else "about "
            raise Refusal(
                "input_too_long",
                f"This model's maximum context length is {self.max_input_tokens(model):.0f} "
                f"tokens, and your input of {about}{size.tokens} tokens exceeds the context "
                "window. Shorten it or split it; POST /v1/tokens/count measures a request.",
                next((name for name in ("messages", "prompt") if name in body.fields), "input"),
            )
        ticket.lane = bisect_left(self._borders, size.tokens)
        ticket.route = model.name, _least_context(body, model, size) if model.contexts[1:] else 0

    def lane(self, size: Size) -> int:
        return bisect_left(self._borders, size.tokens)

    def output_cap(self, body: Body, model: Model, size: Size, observed: list[str]) -> int | None:
        """The most tokens for each answer of the request, or None if no limit is enforced."""
        answers = body.prompts * body.choices
        asked = math.inf if body.max_tokens is None else body.max_tokens * answers
        if not self._output.refuses(min(asked, 2**62), observed):
            return None if self._output.enforced == math.inf else body.max_tokens
        # Some engines refuse a `max_tokens` that overruns the context rather than stop there.
        room = model.contexts[-1] - size.tokens // body.prompts - 1
        return int(max(1, min(self._output.value // answers, room if room > 0 else math.inf)))


def _least_context(body: Body, model: Model, size: Size) -> int:
    """The context that a replica needs for this request, or 0 if any of the model's has it."""
    contexts, wanted = model.contexts, size.tokens + (body.max_tokens or 1)
    if wanted <= contexts[0] or body.prompts > 1:
        return 0
    return int(min(next((c for c in contexts if c >= wanted), contexts[-1]), 2**62))


def _must_fit_whole(body: Body) -> bool:
    """A batch's prompts are judged one by one, and a caller may ask the engine to truncate."""
    truncates = "truncate_prompt_tokens" in body.fields or "truncation" in body.fields
    return body.prompts == 1 and not truncates
