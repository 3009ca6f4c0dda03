// The changes that the page can make. Each is confirmed in a dialog that names its subject.
import { access, askForToken, checkAccess } from "./access.js";
import { call } from "./api.js";
import { $, h } from "./dom.js";

export const CHANGES = {
  drain: {
    verb: "Drain",
    path: "drain",
    key: "replica",
    about: "It gets no new request until it is undrained, even after a restart.",
    options: {
      move: "Move its running requests to other replicas",
      force: "Even if it is the last replica of a model",
    },
  },
  undrain: { verb: "Undrain", path: "undrain", key: "replica", about: "It takes requests again." },
  reject: {
    verb: "Reject",
    path: "feedback/reject",
    key: "request_id",
    about: "The report on this request then counts in no share.",
  },
};

export async function change(kind, subject, whenDone) {
  if (!access.may_change && !(await askForToken("may_change"))) return;
  const { verb, path, key, about, options = {} } = CHANGES[kind];
  const part = (selector) => $(`#confirm ${selector}`);
  const option = ([name, text]) => h("label", h("input", { type: "checkbox", name }), " ", text);
  part("h2").textContent = `${verb} ${subject}?`;
  part(".about").textContent = about;
  part(".options").replaceChildren(...Object.entries(options).map(option));
  part(".problem").textContent = "";
  part(".primary").textContent = verb;
  part("form").onsubmit = async (event) => {
    event.preventDefault();
    const chosen = Object.fromEntries(new FormData(event.target));
    try {
      await call(path, { ...chosen, [key]: subject }, { method: "POST" });
      $("#confirm").close();
    } catch (error) {
      part(".problem").textContent = error.message;
      if (error.status === 401) await checkAccess();
    }
    whenDone();
  };
  $("#confirm").showModal();
}
