"""The errors that Backstay itself answers callers with."""

# code: (status, OpenAI's error type, Anthropic's error type)
_CODES = {
    "invalid_request": (400, "invalid_request_error", "invalid_request_error"),
    "invalid_api_key": (401, "authentication_error", "authentication_error"),
    "forbidden": (403, "permission_error", "permission_error"),
    "model_not_found": (404, "invalid_request_error", "not_found_error"),
    "request_not_found": (404, "invalid_request_error", "not_found_error"),
    "not_found": (404, "invalid_request_error", "not_found_error"),
    "method_not_allowed": (405, "invalid_request_error", "invalid_request_error"),
    "upload_timeout": (408, "invalid_request_error", "invalid_request_error"),
    "input_too_long": (413, "invalid_request_error", "request_too_large"),
    "body_too_large": (413, "invalid_request_error", "request_too_large"),
    "unsupported_encoding": (415, "invalid_request_error", "invalid_request_error"),
    "request_quarantined": (422, "invalid_request_error", "invalid_request_error"),
    "rate_limited": (429, "rate_limit_error", "rate_limit_error"),
    "tenant_concurrency": (429, "rate_limit_error", "rate_limit_error"),
    "user_concurrency": (429, "rate_limit_error", "rate_limit_error"),
    "session_turns": (429, "rate_limit_error", "rate_limit_error"),
    "queue_full": (429, "rate_limit_error", "rate_limit_error"),
    "headers_too_large": (431, "invalid_request_error", "request_too_large"),
    "internal_error": (500, "server_error", "api_error"),
    "upstream_failed": (502, "server_error", "api_error"),
    "overloaded": (503, "server_error", "overloaded_error"),
    "unavailable": (503, "server_error", "api_error"),
    "timeout": (504, "server_error", "timeout_error"),
}


class Refusal(Exception):
    """The message gives the numbers and what the caller can do."""

    def __init__(
        self, code: str, message: str, param: str | None = None, retry_after_s: float | None = None
    ) -> None:
        # Passing every argument on lets a refusal be pickled back from a worker process.
        super().__init__(code, message, param, retry_after_s)
        self.code = code
        self.message = message
        self.param = param
        self.retry_after_s = retry_after_s
        self.status, self.openai_type, self.anthropic_type = _CODES[code]


def invalid(message: str, param: str | None = None) -> Refusal:
    return Refusal("invalid_request", message, param)


def quoted(text: str) -> str:
    """A caller's own words, short enough to say back."""
    return repr(text if len(text) <= 80 else text[:77] + "...")
