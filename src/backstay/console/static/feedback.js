// Callers' reports of bad answers that wait for an operator.
import { h } from "./dom.js";
import { capital, since, words } from "./format.js";
import { button, empty, requestLink } from "./parts.js";

export const MOST_REPORTS = 6;

export function feedback(reports) {
  if (!reports.length) return empty("No report waits. Callers send them to ", h("code", "/v1/feedback"), ".");
  return [
    h("ul.list", reports.slice(0, MOST_REPORTS).map((report) => h(
      "li.row",
      h(
        "div.grow",
        requestLink(report.request_id, capital(words(report.category))),
        h("small", `${report.tenant} · ${report.model} · ${since(report.reported_s)} ago`),
      ),
      button("reject", report.request_id, "Reject"),
    ))),
    reports.length > MOST_REPORTS && h("p.muted", "More wait. ", h("code", "backstay feedback"), " lists them all."),
  ];
}
