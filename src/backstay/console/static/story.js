// One request's story, attempt by attempt.
import { h } from "./dom.js";
import { clock, count, duration, plural, words } from "./format.js";
import { empty, pairs, pill } from "./parts.js";

const VERDICTS = {
  ok: ["good", "finished normally"],
  rejected: ["warn", "the engine refused the request"],
  missing: ["warn", "the engine lacks the model or the route"],
  busy: ["warn", "the engine's queue was full"],
  failed: ["bad", "the engine answered with an error"],
  broken: ["bad", "the answer was cut or unreadable"],
  unreachable: ["bad", "no connection could be made"],
  stalled: ["bad", "the replica stopped making tokens"],
  moved: ["info", "taken off a replica that is out of use"],
  outrun: ["idle", "the other attempt was quicker"],
  cancelled: ["idle", "the caller left, or the gateway stopped"],
  expired: ["bad", "the deadline passed"],
};

export function story(s) {
  const tone = { good: "good", bad: "bad" }[s.outcome] ?? "idle";
  const notes = [
    `Status ${s.status}${s.reason ? `, ${words(s.reason)}` : ""}.`,
    s.resumes > 0 && `Its stream was resumed ${plural(s.resumes, "time")}.`,
    s.unprotected && "From some point on, it could not have been resumed.",
    s.fallback && `The fallback answered: ${s.fallback}.`,
  ];
  return [
    h("p", h("code", s.request_id)),
    h("p", pill(tone, s.outcome), " ", notes.filter(Boolean).join(" ")),
    s.attempts.length
      ? h("ol.list", s.attempts.map((one) => attempt(one, s.duration_s)))
      : empty("It was sent to no replica."),
    pairs("facts", {
      Arrived: clock(s.arrived_s),
      Took: duration(s.duration_s),
      Queued: duration(s.queue_s),
      "First token": duration(s.first_token_s),
      "Token gap": duration(s.token_gap_s),
      [s.is_counted ? "Tokens" : "Tokens, estimated"]: `${count(s.input_tokens)} in, ${count(s.output_tokens)} out`,
      API: s.api + (s.stream ? ", streamed" : ""),
      Tenant: s.tenant,
      Model: s.model,
      Version: s.version,
      Lane: s.lane,
      "User's pseudonym": s.user,
      "Session's pseudonym": s.session,
      Trace: s.trace_id,
    }),
  ];
}

function attempt({ replica, role, verdict, began_s, duration_s, output_tokens }, wholeS) {
  const [tone, meaning] = VERDICTS[verdict] ?? ["idle", verdict];
  const share = (s) => `${Math.min(100, (100 * s) / wholeS || 0)}%`;
  return h(
    `li.attempt.${tone}`,
    h("div.row", h("span.grow", h("b", replica), role !== "first" && ` (${role})`), pill(tone, verdict)),
    h("div.span", h("i", { style: { left: share(began_s), width: share(duration_s) } })),
    h("small", `From ${duration(began_s)}, for ${duration(duration_s)}, ${plural(output_tokens, "token")}: ${meaning}`),
  );
}
