// What holds traffic back: the bottleneck verdict, prompt sizes against the limits, and refusals.
import { h } from "./dom.js";
import { count, words } from "./format.js";
import { bar, empty, pill, prose } from "./parts.js";

const MOST_VERDICTS = 6;

export function verdicts({ bottlenecks }, model) {
  const tone = (verdict) => ({ fine: "good", unknown: "idle" })[verdict] ?? "warn";
  const chosen = bottlenecks
    .filter((found) => !model || found.model === model)
    .sort((a, b) => (a.verdict === "fine") - (b.verdict === "fine"));
  return chosen.slice(0, MOST_VERDICTS).map(({ verdict, sentence }) =>
    h("p.row", pill(tone(verdict), verdict), h("span.muted", prose(sentence))));
}

export function sizes({ prompt_sizes: buckets, limits }) {
  const used = buckets
    .map((bucket, i) => ({ ...bucket, from: buckets[i - 1]?.at_most_tokens ?? 0 }))
    .filter((bucket) => bucket.requests);
  if (!used.length) return empty("No prompt in this window.");
  const most = Math.max(...used.map((bucket) => bucket.requests));
  const rows = used.map(({ from, at_most_tokens: edge, requests }) =>
    [edge, bar("info", `${count(from + 1)}–${count(edge)}`, requests / most, count(requests))]);
  for (const [tokens, same] of Map.groupBy(limits, (limit) => limit.tokens)) {
    const names = same.map((limit) => limit.name).join(", ");
    rows.push([tokens, h("li.limit", `Limit of ${count(tokens)}: ${names}`)]);
  }
  return h("ol.bars", rows.sort((a, b) => a[0] - b[0]).map(([, row]) => row));
}

export function refusals({ refusals: reasons }) {
  const counts = Object.entries(reasons).sort((a, b) => b[1] - a[1]);
  if (!counts.length) return empty("No request was refused in this window.");
  return h("ol.bars", counts.map(([reason, n]) => bar("warn", words(reason), n / counts[0][1], count(n))));
}
