// The small elements that several panels use. A tone is good, warn, bad, info or idle.
import { h } from "./dom.js";

export const pill = (tone, text) => h(`span.pill.${tone}`, text);
export const empty = (...text) => h("p.empty", ...text);

export function meter(tone, share) {
  const width = `${Math.min(100, Math.max(0, share * 100 || 0)).toFixed(1)}%`;
  return h(`span.meter.${tone}`, { "aria-hidden": "true" }, h("i", { style: { width } }));
}

/** Labelled values, from an object. Empty ones are left out. */
export function pairs(kind, values) {
  const known = Object.entries(values).filter(([, value]) => value);
  return h(`dl.${kind}`, known.map(([label, value]) => h("div", h("dt", label), h("dd", value))));
}

export const bar = (tone, label, share, value) =>
  h("li", h("span", label), meter(tone, share), h("span", value));

/** A sentence of the server's, with `commands` set as code. */
export function prose(text) {
  const parts = text.split("`");
  return parts.length % 2 ? parts.map((part, i) => (i % 2 ? h("code", part) : part)) : text;
}

export const button = (action, subject, label) =>
  h("button", { "data-do": action, "data-subject": subject, "aria-label": `${label} ${subject}` }, label);

export const requestLink = (id, text = id) =>
  h("a", { href: `#request=${encodeURIComponent(id)}` }, text);
