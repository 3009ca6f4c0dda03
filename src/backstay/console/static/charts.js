// The live charts. Plotly reads markup in its labels, so it is given numbers and our words only.
import { $, h, show } from "./dom.js";
import { duration, number, percent } from "./format.js";
import { empty } from "./parts.js";

const PLOTLY = "console/plotly.js";
const TIME = { write: duration, scale: 1000, suffix: " ms" };
const SHARE = { write: percent, scale: 100, suffix: "%" };
const PLAIN = { write: number, scale: 1, suffix: "" };
// Each line is a series, its label and its tone.
const CHARTS = [
  ["First token", TIME, ["first_token_p50_s", "p50", "info"], ["first_token_p99_s", "p99", "warn"]],
  ["Token gap", TIME, ["token_gap_p50_s", "p50", "info"], ["token_gap_p99_s", "p99", "warn"]],
  ["Output tokens/s", PLAIN, ["output_tokens_per_s", "", "info"]],
  ["Requests/s", PLAIN, ["requests_per_s", "all", "info"], ["bad_per_s", "errors", "bad"]],
  ["Queue", PLAIN, ["queued", "", "info"]],
  ["Batch size", PLAIN, ["batch_size", "", "info"]],
  ["KV use", SHARE, ["kv_use", "", "info"]],
  ["Prefix hits", SHARE, ["prefix_hit_rate", "", "info"]],
];

let loading;
let latest;

export function charts(data) {
  const isEmpty = !data.series.requests_per_s.some(Boolean); // canaries alone move the others
  $("#plots").hidden = isEmpty;
  if (isEmpty) return empty("No request has ended in this window. The charts begin with the first one.");
  if (!$("#plots").children.length) {
    $("#plots").append(...CHARTS.map(() => h("figure", h("figcaption.row"), h("div.plot"))));
  }
  CHARTS.forEach(([title, unit, ...lines], i) => show(
    $("#plots").children[i].firstChild,
    h("h3.grow", title),
    lines.map(([key, label, tone]) =>
      h(`small.${tone}`, `${label} ${unit.write(data.series[key]?.findLast((v) => v != null))}`)),
  ));
  latest = data;
  loading ??= loadPlotly();
  loading.then(draw, () => (loading = null)); // the next refresh tries again
  return [];
}

/** Megabytes of script, which wait until the first screen is drawn. */
async function loadPlotly() {
  await new Promise((resolve) => setTimeout(resolve, 300));
  // Plotly adds style sheets, which the page's policy forbids, unless their ids are taken.
  const source = await (await fetch(PLOTLY)).text();
  const digests = [...source.matchAll(/getElementById\("([0-9a-f]{64})"\)/g)].map(([, id]) => id);
  for (const id of ["plotly.js-style-global", ...digests]) {
    document.head.append(h("meta.no-inline-styles", { id }));
  }
  await new Promise((onload, onerror) => {
    document.head.append(Object.assign(h("script", { src: PLOTLY }), { onload, onerror }));
  });
}

/** Plotly cannot read a CSS variable. */
function colour(name) {
  const probe = document.body.appendChild(h("i", { style: { color: `var(--${name})` } }));
  const { color } = getComputedStyle(probe);
  probe.remove();
  return color;
}

async function draw() {
  if ($("#plots").hidden) return;
  const { series, time_s } = latest;
  const tones = { info: colour("accent"), warn: colour("warn"), bad: colour("bad") };
  const [muted, grid, card, text] = ["muted", "line", "card", "text"].map(colour);
  // A young gateway's few points get the whole width.
  const first = Math.max(0, time_s.findIndex((_, i) => Object.values(series).some((s) => s[i])));
  const x = time_s.slice(first).map((s) => new Date(s * 1000));
  for (const [i, [, { scale, suffix }, ...lines]] of CHARTS.entries()) {
    await new Promise((resolve) => setTimeout(resolve)); // keys and clicks get their turn
    const traces = lines.map(([key, name, tone]) => {
      const y = (series[key] ?? []).slice(first).map((v) => (v == null ? null : v * scale));
      const isAlone = (at) => y[at - 1] == null && y[at + 1] == null;
      return {
        x, y, name,
        mode: "lines+markers",
        line: { color: tones[tone], width: 1.6 },
        marker: { size: y.map((_, at) => (isAlone(at) ? 4 : 0)), opacity: 1, line: { width: 0 } },
        fill: lines.length === 1 && !y.slice(0, -1).includes(null) ? "tozeroy" : "none",
        fillcolor: tones[tone].replace("rgb(", "rgba(").replace(")", ", 0.12)"),
        hovertemplate: `${name} %{y:,.3~r}${suffix}<extra></extra>`,
      };
    });
    const isFlat = !traces.some((trace) => trace.y.some(Boolean));
    const axis = { fixedrange: true, zeroline: false, gridcolor: grid, nticks: 4, ticklabelstandoff: 4 };
    const layout = {
      margin: { l: 52, r: 8, t: 8, b: 24 },
      paper_bgcolor: card,
      plot_bgcolor: card,
      font: { color: muted, size: 10, family: "system-ui, sans-serif" },
      showlegend: false,
      hovermode: "x",
      hoverlabel: { bgcolor: card, font: { color: text } },
      xaxis: { ...axis, type: "date", showgrid: false, tickformat: "%H:%M:%S", tickangle: 0, range: [x[0], x.at(-1)] },
      yaxis: { ...axis, rangemode: "tozero", ticksuffix: suffix, ...(isFlat && { range: [0, 1] }) },
    };
    const plot = $("#plots").children[i].lastChild;
    window.Plotly.react(plot, traces, layout, { displayModeBar: false, responsive: true });
  }
}
