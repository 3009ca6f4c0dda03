"""A statement: each tenant's own results, against every objective that covers it."""

from collections import defaultdict
from functools import cache

from msgspec.structs import replace

from backstay.config.slo import Objective
from backstay.ledger import objectives, totals
from backstay.ledger.questions import Question
from backstay.ledger.reports import Reporter, SloReport
from backstay.ledger.totals import Scope, Total


def statement(
    reporter: Reporter, question: Question, configured: list[Objective], tenants: list[str]
) -> list[SloReport]:
    """It covers `tenants`, and any other that had requests in the window."""

    @cache
    def by_tenant(scope: Scope, from_s: float, until_s: float) -> dict[str, list[Total]]:
        found = defaultdict(list)
        for total in totals.read(reporter.connection, scope, from_s, until_s):
            found[total.tenant].append(total)
        return found

    # One tenant's statement is its part of everyone's.
    chosen = replace(question, tenant=None).objectives(configured)
    own = {(o.tenant, o.kind, o.model, o.version) for o in chosen}
    lines = []
    for objective in chosen:
        window = question.window_of(objective, reporter.now)
        scope = Scope(None, objective.model, objective.version)
        seen = by_tenant(scope, window.from_s, window.until_s)
        # A request with no valid key has no tenant.
        covered = {objective.tenant} if objective.tenant else {*tenants, *seen} - {""}
        for tenant in covered if question.tenant is None else covered & {question.tenant}:
            if not objective.tenant and (tenant, objective.kind, *scope[1:]) in own:
                continue  # its own objective replaces the fleet's
            events = None
            if objective.kind == "completion":
                endings = ((t.outcome, t.reason, t.is_retry, t.requests) for t in seen[tenant])
                events = objectives.sort(objective, endings)
            line = reporter.report(objective.model_copy(update={"tenant": tenant}), window, events)
            # Most tenants have no promise of throughput.
            if objective.kind != "throughput" or objective.tenant or line.eligible:
                lines.append(line)
    return sorted(lines, key=lambda line: line.tenant or "")
