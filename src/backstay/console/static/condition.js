// One word for a replica's condition, with the reason for it and what to do about it.

const LOG = "Check its engine's process and log. It rejoins by itself once it answers.";
const EXCLUSIONS = {
  canary: ["bad", "quarantined", "Restart its engine, and check its GPU and weights. `backstay tainted` lists the answers in doubt."],
  stall: ["bad", "stalled", "Restart its engine if it stays stalled."],
  slow: ["warn", "ejected", "Check its GPU's clocks and temperature. It rejoins once it keeps pace."],
  drain: ["info", "drained", "Undrain it when the work on it is done."],
  removed: ["idle", "leaving", ""],
  idle_check: ["idle", "checking", ""],
};
const STATES = {
  down: ["bad", LOG],
  silent: ["warn", LOG],
  loading: ["warn", "Wait for it to load its model."],
  unknown: ["idle", ""],
};

/** `mend` is empty where nothing is wrong. */
export function conditionOf(replica) {
  const { state, breaker, exclusions, canary } = replica;
  const reason = [replica.reason, ...Object.values(exclusions)].filter(Boolean).join("; ");
  const is = (tone, word, mend, why = reason) => ({ tone, word, mend, reason: why });
  if (state !== "ready") {
    const [tone, mend] = STATES[state] ?? ["warn", LOG];
    return is(tone, state, mend);
  }
  const source = Object.keys(EXCLUSIONS).find((name) => name in exclusions);
  if (source) return is(...EXCLUSIONS[source]);
  if (Object.keys(exclusions).length) return is("warn", "excluded", LOG);
  if (breaker === "open") return is("bad", "failing", LOG, "its requests failed, so its breaker is open");
  if (breaker === "probing") return is("warn", "on trial", "", "its next request decides if it is back");
  if (canary?.state === "suspect") return is("warn", "suspect", "", canary.reason);
  return is("good", "ready", "");
}

export const isServing = (replica) =>
  replica.state === "ready" && replica.breaker !== "open" && !Object.keys(replica.exclusions).length;
