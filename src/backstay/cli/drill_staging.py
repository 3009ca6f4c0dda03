"""Reaches a staging gateway for `backstay drill`. Only that command's body imports this."""

import asyncio
import os
import re
from pathlib import Path

from backstay.config.values import parse_url
from backstay.drills.staging import Staging
from backstay.records.drill import Injection
from backstay.records.problem import Problem
from backstay.records.status import GatewayStatus
from backstay.runtime.admin_client import AdminPort, NoAnswer

KEY_VARIABLE = "BACKSTAY_DRILL_KEY"


def staging_at(url: str, admin: str | None, state: Path | None) -> Staging:
    key = os.environ.get(KEY_VARIABLE, "").strip()
    if not re.fullmatch(r"[!-~]*", key):
        raise Problem(f"{KEY_VARIABLE} holds more than a key; write ASCII with no spaces")
    try:
        url = parse_url(url)
    except ValueError as error:
        raise Problem(f"--staging: {error}".replace("api_key", KEY_VARIABLE)) from None
    port = AdminPort(admin, state)

    async def status() -> GatewayStatus:
        if (gateway := (await asyncio.to_thread(port.status)).gateway) is None:
            raise NoAnswer("the gateway process does not answer; see `backstay status`")
        return gateway

    async def inject(order: Injection) -> GatewayStatus:
        query = {"mark": order.mark, "lasts_s": str(order.lasts_s), "fault": order.fault}
        query["replicas"] = "\n".join(order.replicas)
        return await asyncio.to_thread(
            lambda: port.change("/api/drills/inject", GatewayStatus, **query)
        )

    return Staging(url, key, status, inject)
