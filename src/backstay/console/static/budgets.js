// Each objective's budget, and how fast it burns.
import { h } from "./dom.js";
import { count, duration, number, percent, plural, words } from "./format.js";
import { empty, meter, pill } from "./parts.js";

export function budgets(objectives, lately) {
  if (!objectives.length) return empty("No objective. Add one under ", h("code", "slos"), " in the config.");
  return h("ul.list", objectives.map((slo) => budget(slo, lately?.find((one) => one.name === slo.name))));
}

function budget(slo, lately) {
  const left = slo.budget_left_share;
  const [tone, word] = left == null ? ["idle", "no requests"]
    : slo.spent ? ["bad", "spent"]
    : [left < 0.25 ? "warn" : "good", `${percent(left)} left`];
  const aim = words(slo.kind) + (slo.threshold_s == null ? "" : ` within ${duration(slo.threshold_s)}`);
  const burn = (value) => (value == null ? "–" : `${number(value)}×`);
  return h(
    "li",
    h("div.row", h("span.grow", h("b", slo.name), h("span.muted", ` ${percent(slo.target, 4)} ${aim}`)), pill(tone, word)),
    meter(tone, left),
    left != null && h(
      "small",
      `${percent(slo.sli, 3)} good, ${count(slo.bad)} bad of ${plural(slo.eligible, "request")}. `,
      `Burn ${burn(slo.burn)}, and ${burn(lately?.burn)} in the last 5 min.`,
      slo.gap_count > 0 && " Some records are missing.",
    ),
  );
}
