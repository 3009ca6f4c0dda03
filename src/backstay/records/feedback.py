"""A caller's report on an answer. It holds no words of the caller's."""

import re
from typing import Literal, get_args

from msgspec import Struct

Category = Literal["wrong_answer", "wrong_source", "outdated", "incomplete", "unsafe"]
CATEGORIES: tuple[Category, ...] = get_args(Category)
State = Literal["waiting", "rejected", "case_written"]

KEPT_S = 7 * 86400
REQUEST_ID = re.compile(r"req_[0-9a-f]{24}")
ADMIN_ROUTE = "/api/feedback/reports"  # where the gateway passes reports on


class Report(Struct):
    request_id: str
    tenant: str
    user: str  # a pseudonym, or empty
    model: str
    version: str
    category: Category
    state: State
    ended_s: float  # when the request did, in Unix time
    reported_s: float  # the first time
