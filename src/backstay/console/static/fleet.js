// The fleet by region, zone and node.
import { conditionOf, isServing } from "./condition.js";
import { h } from "./dom.js";
import { count, percent } from "./format.js";
import { button, empty, meter, pill, prose } from "./parts.js";

// Past this many, a healthy replica is only a tile, so that trouble is not scrolled out of sight.
const MOST_LISTED = 24;
const MOST_TROUBLED = 6; // listed in each zone of such a fleet

export function fleet({ gateway }, filter) {
  if (!gateway) return empty("The fleet is unknown while the gateway does not answer.");
  const wanted = filter.trim().toLowerCase();
  const matches = (r) => [r.name, r.region, r.zone, r.node, r.engine, r.version, conditionOf(r).word]
    .some((text) => text?.toLowerCase().includes(wanted));
  const shown = new Set(gateway.replicas.filter(matches));
  if (!shown.size) return empty("No replica matches.");
  const isLarge = shown.size > MOST_LISTED;
  const holding = (replicas, key) =>
    [...Map.groupBy(replicas, (r) => r[key])].filter(([, own]) => own.some((r) => shown.has(r)));
  return [
    holding(gateway.replicas, "region").map(([region, replicas]) => [
      region && h("h3", h("span.muted", "Region "), region),
      h("div.zones", holding(replicas, "zone").map(([name, own]) => zone(name, own, shown, isLarge))),
    ]),
    isLarge && h("p", h("small", "Each tile is a replica. Choose one, or filter, to see it in full.")),
  ];
}

function zone(name, replicas, shown, isLarge) {
  const serving = replicas.filter(isServing).length;
  const own = replicas.filter((r) => shown.has(r));
  const listed = isLarge ? own.filter((r) => !isServing(r)).slice(0, MOST_TROUBLED) : own;
  return h(
    `div.zone.${serving ? "idle" : "bad"}`,
    h(
      "div.row",
      h("h3.grow", name ? [h("span.muted", "Zone "), name] : "No zone"),
      h("small", `${count(serving)} of ${count(replicas.length)} serving`),
    ),
    isLarge && h("div.tiles", { "aria-hidden": "true" }, own.map(tile)),
    [...Map.groupBy(listed, (r) => r.node)].map(([node, together]) =>
      h("div.node", node && h("small", `Node ${node}`), together.map(row))),
  );
}

function tile(replica) {
  const { tone, word } = conditionOf(replica);
  const title = `${replica.name}: ${word}`;
  return h(`i.${tone}`, { title, "data-do": "filter", "data-subject": replica.name });
}

function row(replica) {
  const { name, requests_in_flight: running, max_concurrency: slots, load } = replica;
  const { tone, word, reason } = conditionOf(replica);
  const facts = [
    replica.engine,
    replica.version,
    `${count(running)} of ${count(slots)} slots`,
    load.kv_use != null && `KV ${percent(load.kv_use)}`,
  ];
  return h(
    `div.replica.${tone}`,
    h(
      "div.row",
      h("b.grow", { title: replica.url }, name),
      pill(tone, word),
      "drain" in replica.exclusions ? button("undrain", name, "Undrain") : button("drain", name, "Drain"),
    ),
    meter("info", running / slots),
    h("small", facts.filter(Boolean).join(" · ")),
    reason && h("p.reason", prose(reason)),
  );
}
