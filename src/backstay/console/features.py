"""The parts of the control process that are built on the ledger."""

from collections.abc import Callable
from typing import Protocol

from fastapi import APIRouter

from backstay.console import (
    alerts,
    charts,
    cost,
    drills,
    feedback,
    page,
    slo,
    telemetry,
    tiers,
    timeline,
)
from backstay.console.control import Control


class Feature(Protocol):
    router: APIRouter

    async def run(self) -> None:
        """Its work in the background, until it is cancelled."""


FEATURES: tuple[Callable[[Control], Feature], ...] = (
    slo.SloFeature,
    alerts.AlertsFeature,
    telemetry.TelemetryFeature,
    cost.CostFeature,
    feedback.FeedbackFeature,
    timeline.TimelineFeature,
    charts.ChartsFeature,
    tiers.TiersFeature,
    drills.DrillsFeature,
    page.PageFeature,
)
