// What is wrong now, the worst first, each with what to do about it.
import { conditionOf } from "./condition.js";
import { capital, plural, since } from "./format.js";

const ORDER = ["bad", "warn", "info"];
const MOST_NAMED = 3;

export const unserved = (gateway) => gateway.models.filter((model) => !model.ready.length);

export function findingsOf(status, alerts) {
  const found = [];
  const add = (tone, what, why, mend, act) => found.push({ tone, what, why, mend, act });
  const { gateway } = status;
  if (!gateway) {
    add("bad", capital(status.reason), "", "Read the log of `backstay serve`, which restarts it.");
  } else {
    for (const model of unserved(gateway)) {
      const mend = "Bring one of its replicas back, or add one and run `backstay reload`.";
      add("bad", `No replica serves ${model.name}`, "", mend);
    }
    for (const { kind, name, since_s, replicas, reason } of gateway.outages) {
      const why = `${plural(replicas.length, "replica")}, for ${since(since_s)}: ${reason}`;
      const mend = `Check the power and network of ${name}, and that the rest carry the load.`;
      add("bad", `${capital(kind)} ${name} is lost`, why, mend);
    }
    for (const { tone, word, reason, mend, names } of troubled(gateway)) {
      if (names.length > 1) {
        const some = names.slice(0, MOST_NAMED).join(", ") + (names.length > MOST_NAMED ? ", …" : "");
        add(tone, `${names.length} replicas are ${word}`, some, `For each: ${mend}`);
      } else {
        const act = word === "drained" && ["undrain", names[0], "Undrain"];
        add(tone, `${names[0]} is ${word}`, reason, mend, act);
      }
    }
    if (gateway.quarantined.length) {
      const what = `${plural(gateway.quarantined.length, "request")} in quarantine`;
      add("warn", what, "for crashing engines", "`backstay quarantine` shows whose they are.");
    }
  }
  const firing = (alerts?.firing ?? []).filter((alert) => alert.severity !== "none"); // a heartbeat
  for (const alike of Map.groupBy(firing, (alert) => `${alert.name} ${alert.objective}`).values()) {
    const alert = alike.find((one) => one.severity === "page") ?? alike[0];
    const what = `${alert.name} has fired for ${since(alert.started_s)}`;
    add(alert.severity === "page" ? "bad" : "warn", what, alert.summary, alert.action);
  }
  for (const { model, verdict, sentence, action } of status.bottlenecks) {
    if (verdict === "fine" || verdict === "unknown") continue;
    add("warn", `${model} is ${verdict}`, sentence, `${capital(action)}.`);
  }
  return found.sort((a, b) => ORDER.indexOf(a.tone) - ORDER.indexOf(b.tone));
}

/** Replicas in the same condition are one finding, and those of a lost domain are none. */
function troubled(gateway) {
  const lost = new Set(gateway.outages.flatMap((outage) => outage.replicas));
  const groups = new Map();
  for (const replica of gateway.replicas) {
    const condition = conditionOf(replica);
    if (!condition.mend || lost.has(replica.name)) continue;
    if (!groups.has(condition.word)) groups.set(condition.word, { ...condition, names: [] });
    groups.get(condition.word).names.push(replica.name);
  }
  return groups.values();
}
