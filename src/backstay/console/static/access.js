// What this tab may do, and the dialog that asks for a token.
import { call, keepToken, token } from "./api.js";
import { $ } from "./dom.js";

export const access = { may_read: true, may_change: false };

export async function checkAccess() {
  Object.assign(access, await call("access"));
  const held = access.may_change ? "Admin" : "Read only";
  $("#access").textContent = token() ? `${held}: sign out` : "Enter token";
}

/** Resolves, once the dialog closes, to whether the tab has the right that it needs. */
export function askForToken(needed) {
  const dialog = $("#token");
  const form = dialog.querySelector("form");
  const problem = dialog.querySelector(".problem");
  problem.textContent = "";
  form.onsubmit = async (event) => {
    event.preventDefault();
    const bearer = form.elements.token.value.trim();
    try {
      const given = /^[ -~]+$/.test(bearer) ? await call("access", {}, { bearer }) : {};
      if (!given.token) throw new Error("That is neither the admin token nor the read token.");
      if (!given[needed]) throw new Error("That token only reads. This needs the admin token.");
      keepToken(bearer);
      await checkAccess();
      dialog.close();
    } catch (error) {
      problem.textContent = error.message;
    }
  };
  form.reset();
  dialog.showModal();
  return new Promise((resolve) => {
    dialog.addEventListener("close", () => resolve(access[needed]), { once: true });
  });
}
