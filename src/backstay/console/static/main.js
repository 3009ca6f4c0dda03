// Joins each panel to its feed, and each control to what it does.
import { access, askForToken, checkAccess } from "./access.js";
import { call, keepToken, token } from "./api.js";
import { budgets } from "./budgets.js";
import { CHANGES, change } from "./changes.js";
import { charts } from "./charts.js";
import { cost } from "./cost.js";
import { $, h, show } from "./dom.js";
import { Feed } from "./feed.js";
import { MOST_REPORTS, feedback } from "./feedback.js";
import { fleet } from "./fleet.js";
import { capital, clock, since } from "./format.js";
import { empty } from "./parts.js";
import { story } from "./story.js";
import { showSummary } from "./summary.js";
import { followTheme } from "./theme.js";
import { drills, tiers } from "./tiers.js";
import { timeline } from "./timeline.js";
import { refusals, sizes, verdicts } from "./traffic.js";

const feeds = {
  status: new Feed("status", 2),
  lately: new Feed("slo", 5, () => ({ window: "5m" })),
  alerts: new Feed("alerts", 5),
  timeline: new Feed("timeline", 3, () => ({ window: $("#history").value, limit: 200 })),
  charts: new Feed("charts", 5, () => ({ window: $("#window").value, model: $("#model").value })),
  slo: new Feed("slo", 15),
  tiers: new Feed("tiers", 15),
  drills: new Feed("drills", 30, () => ({ limit: 200 })),
  cost: new Feed("cost", 30),
  feedback: new Feed("feedback/reports", 10, () => ({ state: "waiting", limit: MOST_REPORTS + 1 })),
};

/** A route that fails spoils only its own panels, which say how old what they show is. */
function panel(id, feed, draw) {
  const body = $(`#${id} > .body`);
  show(body, empty("Loading…"));
  feed.listeners.push(() => {
    const age = feed.value ? ` This is from ${clock(feed.readS)}.` : "";
    const problem = feed.error && h("p.problem", `${capital(feed.error.message).replace(/\.?$/, ".")}${age}`);
    try {
      show(body, problem, feed.value && draw(feed.value));
    } catch (error) {
      show(body, h("p.problem", "This reply cannot be shown. Reload the page if Backstay was upgraded."));
      console.error(error);
    }
  });
}

for (const feed of [feeds.status, feeds.lately, feeds.alerts]) {
  feed.listeners.push(() => showSummary(feeds.status, feeds.lately, feeds.alerts));
}
panel("fleet", feeds.status, (status) => fleet(status, $("#filter").value));
panel("verdicts", feeds.status, (status) => verdicts(status, $("#model").value));
panel("timeline", feeds.timeline, timeline);
panel("charts", feeds.charts, charts);
panel("sizes", feeds.charts, sizes);
panel("refusals", feeds.charts, refusals);
panel("budgets", feeds.slo, (objectives) => budgets(objectives, feeds.lately.value));
panel("tiers", feeds.tiers, tiers);
panel("drills", feeds.drills, drills);
panel("cost", feeds.cost, cost);
panel("feedback", feeds.feedback, feedback);
feeds.status.listeners.push(() => {
  const status = feeds.status.value;
  if (!status?.gateway) return;
  $("#version").textContent = `Backstay ${status.version}, up ${since(status.started_s)}`;
  const chosen = $("#model").value;
  const names = new Set(["", ...status.gateway.models.map((model) => model.name), chosen]);
  show($("#model"), [...names].map((value) => h("option", { value }, value || "All models")));
  $("#model").value = chosen;
});

/** The status goes first, so that the first screen waits for nothing else. */
async function refreshAll() {
  if (!access.may_read) return;
  const { status, ...rest } = feeds;
  await status.refresh();
  for (const feed of Object.values(rest)) feed.refresh();
}

async function showStory(id) {
  const body = $("#story .body");
  show(body, empty("Loading…"));
  if (!$("#story").open) $("#story").showModal();
  const explain = (error) => h("p.problem", capital(error.message));
  show(body, await call(`requests/${encodeURIComponent(id)}`).then(story, explain));
}

const inAddress = (key) => new URLSearchParams(location.hash.slice(1)).get(key);
const clearAddress = () => history.replaceState(null, "", location.pathname);

async function open() {
  if (/^[ -~]+$/.test(inAddress("token") ?? "")) {
    keepToken(inAddress("token"));
    clearAddress();
  }
  await checkAccess().catch(() => {}); // the feeds will say what is wrong
  if (!access.may_read) {
    for (const feed of Object.values(feeds)) {
      feed.error = Object.assign(new Error("this needs a token"), { status: 401 });
      feed.tell();
    }
    if (!(await askForToken("may_read"))) return;
  }
  refreshAll();
  if (inAddress("request")) showStory(inAddress("request"));
}

const actions = {
  theme: followTheme(() => feeds.charts.value && feeds.charts.tell()),
  close: (_, target) => target.closest("dialog").close(),
  filter(name) {
    $("#filter").value = name;
    feeds.status.tell();
  },
  async token() {
    if (token()) {
      keepToken("");
      location.reload();
    } else if (await askForToken("may_read")) refreshAll();
  },
};

document.addEventListener("click", ({ target }) => {
  const { do: action, subject } = target.closest("[data-do]")?.dataset ?? {};
  if (action in CHANGES) change(action, subject, refreshAll);
  else actions[action]?.(subject, target);
});
document.addEventListener("visibilitychange", () => document.hidden || refreshAll());
addEventListener("hashchange", () => {
  if (inAddress("token")) open();
  else if (inAddress("request")) showStory(inAddress("request"));
});
$("#story").onclose = clearAddress;
$("#find").onsubmit = (event) => {
  event.preventDefault();
  location.hash = `request=${encodeURIComponent(event.target.elements.request.value.trim())}`;
};
$("#filter").oninput = () => feeds.status.tell();
$("#history").onchange = () => feeds.timeline.refresh();
$("#window").onchange = $("#model").onchange = () => feeds.charts.refresh();

open();
