"""Asks a running Backstay what its fleet survives."""

from collections.abc import Sequence
from urllib.parse import urlencode

from backstay.config.faults import printable
from backstay.console.replies import ErrorReply
from backstay.planning.tiers import TiersReport
from backstay.records.problem import Problem
from backstay.runtime.admin_client import AdminPort


class TiersPort(AdminPort):
    def tiers(self, loads: Sequence[str], target: float | None) -> TiersReport:
        query = {"load": loads, "members": "true"} | ({"target": str(target)} if target else {})
        path = f"/api/tiers?{urlencode(query, doseq=True, errors='replace')}"
        status, body = self._exchange("GET", path)
        if status == 400:
            raise Problem(printable(self._decode(status, body, ErrorReply).error.message))
        return self._decode(status, body, TiersReport)
