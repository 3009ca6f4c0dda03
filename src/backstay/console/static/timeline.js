// What has happened, the newest first.
import { h } from "./dom.js";
import { clock } from "./format.js";
import { empty, pill, prose, requestLink } from "./parts.js";

export function timeline(events) {
  if (!events.length) return empty("Nothing has happened in this window.");
  return h("ol.events", events.map(({ time_s, kind, text, level, request_id }) => h(
    "li",
    h("time", clock(time_s)),
    h(
      "div",
      pill(level === "warning" ? "warn" : "idle", kind), " ", prose(text), " ",
      request_id && requestLink(request_id, "Follow the request"),
    ),
  )));
}
