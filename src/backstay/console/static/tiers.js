// What the layout survives on paper, and the drills that tried it.
import { h } from "./dom.js";
import { capital, count, duration, since } from "./format.js";
import { empty, pill, prose } from "./parts.js";

const MOST_DRILLS = 5;

export function tiers({ survives, summary, warnings }) {
  const loss = (kind) => {
    const known = survives?.[kind];
    const [tone, word] = known == null ? ["idle", "unknown"] : known ? ["good", "yes"] : ["warn", "no"];
    return pill(tone, `${capital(kind)} loss: ${word}`);
  };
  return [
    h("p", ["node", "zone", "region"].map((kind) => [loss(kind), " "])),
    h("p", prose(summary)),
    h("ul.list", warnings.map((warning) => h("li", h("small", prose(capital(warning)))))),
  ];
}

/** The latest run of each drill. Failures come first, and none is left out. */
export function drills(runs) {
  if (!runs.length) return empty("None yet. ", h("code", "backstay drill"), " tries a failover before an outage does.");
  const latest = [...Map.groupBy(runs, (run) => `${run.target} ${run.name}`).values()]
    .map(([newest]) => newest)
    .sort((a, b) => a.passed - b.passed);
  const shown = latest.filter((run, i) => i < MOST_DRILLS || !run.passed);
  return h("ul.list", shown.map((run) => h(
    "li",
    h(
      "div.row",
      h("span.grow", h("b", run.name), h("span.muted", ` ${run.target}, ${since(run.time_s)} ago`)),
      run.passed ? pill("good", "passed") : pill("bad", "failed"),
    ),
    h(
      "small",
      `${count(run.answers_lost)} of ${count(run.answers)} answers lost. `,
      `To detect: ${duration(run.detect_s)}. To recover: ${duration(run.recover_s)}.`,
    ),
  )));
}
