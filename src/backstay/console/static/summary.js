// The first screen: are callers being served, what is broken, and what should I do.
import { isServing } from "./condition.js";
import { $, h, show } from "./dom.js";
import { findingsOf, unserved } from "./findings.js";
import { capital, count, percent, plural } from "./format.js";
import { button, empty, pairs, prose } from "./parts.js";

const MOST_FINDINGS = 5;
const LATELY = "in the last 5 minutes";

/** Takes feeds. Old news of a port that has gone quiet is never shown as the present. */
export function showSummary(status, lately, alerts) {
  if (status.error) return showUnknown(status.error);
  if (!status.value) return;
  const { gateway, warnings } = status.value;
  const whole = (lately.error ? [] : lately.value ?? []).find(
    (slo) => slo.kind === "completion" && !(slo.tenant || slo.model || slo.version),
  );
  const answer = answerOf(status.value, whole);
  const findings = findingsOf(status.value, alerts.value);
  if (answer.finding) findings.push(answer.finding);
  showAnswer(answer, gateway && pairs("stats", {
    "Answered, 5 min": percent(whole?.sli, 2),
    "In flight": count(gateway.requests_in_flight),
    Queued: count(gateway.lanes.reduce((sum, lane) => sum + lane.queued, 0)),
    Replicas: `${count(gateway.replicas.filter(isServing).length)} of ${count(gateway.replicas.length)}`,
  }));
  const notes = warnings.length > 0 && h(
    "details",
    h("summary", plural(warnings.length, "warning")),
    h("ul.list", warnings.map((warning) => h("li", h("small", prose(warning))))),
  );
  const blind = alerts.error && h("p.problem", `Alerts are unknown: ${alerts.error.message}`);
  showFindings(findings, blind, notes);
}

function answerOf({ ready, reason, gateway, totals }, whole) {
  const is = (tone, word, why, finding) => ({ tone, word, why, finding });
  if (!ready) return is("bad", "No", `${capital(reason)}.`);
  const without = unserved(gateway);
  if (without.length) return is("bad", "Not all", `${plural(without.length, "model")} with no replica.`);
  if (whole?.bad) {
    const why = `${count(whole.bad)} of ${plural(whole.eligible, "request")} failed ${LATELY}.`;
    if (whole.met) return is("good", "Yes", `${why} That is within the objective.`);
    const tone = whole.sli < 0.9 ? "bad" : "warn";
    const mend = "See Refusals below. `backstay top --outcome bad --window 5m` lists them.";
    return is(tone, "Not all", why, { tone, what: "Requests have failed", why, mend });
  }
  if (whole?.eligible) {
    const refused = whole.excluded.over_quota;
    const apart = refused ? ` ${count(refused)} over their quota were refused.` : "";
    return is("good", "Yes", `${plural(whole.good, "request")} answered ${LATELY}, and none failed.${apart}`);
  }
  if (totals?.requests === 0) return is("info", "Ready", "No request has come yet. Point an OpenAI client at the gateway's /v1.");
  return is("info", "Ready", whole ? `No request has counted ${LATELY}.` : "Every model has a replica.");
}

function showAnswer({ tone, word, why }, stats) {
  $("#served").className = tone;
  document.title = tone === "good" || tone === "info" ? "Backstay" : `${word} · Backstay`;
  show($("#served .body"), h("p.verdict", { role: "status" }, word), h("p", why), stats);
}

function showFindings(findings, blind, notes) {
  const list = (write) => findings.length > 0 && h(
    "ol.list",
    findings.slice(0, MOST_FINDINGS).map((finding, i) =>
      h("li.row", h(`span.number.${finding.tone}`, i + 1), write(finding))),
  );
  const rest = findings.slice(MOST_FINDINGS);
  show(
    $("#broken .body"),
    list(({ what, why }) => h("div.grow", h("b", what), h("small", prose(why)))) || empty("Nothing."),
    rest.length > 0 && h(
      "details",
      h("summary", `${rest.length} more`),
      h("ul.list", rest.map(({ what, mend }) => h("li", what, h("small", prose(mend))))),
    ),
    blind,
  );
  show(
    $("#mend .body"),
    list(({ mend, act }) => [h("div.grow", prose(mend)), act && button(...act)]) || empty("Nothing needs you now."),
    notes,
  );
}

function showUnknown(error) {
  const isLocked = error.status === 401 || error.status === 403;
  const why = isLocked ? "This port needs a token." : `${capital(error.message)}.`;
  const mend = isLocked
    ? "Enter the admin token or the read token, with the button above."
    : "Ask the gateway's own `/readyz`, since it serves without this port. Then read the log of `backstay serve`.";
  showAnswer({ tone: "warn", word: "Unknown", why });
  showFindings([{ tone: "warn", what: "The console cannot see the gateway", why, mend }]);
}
