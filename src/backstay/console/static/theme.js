// Light or dark: the system's choice, until the button is pressed.
import { $ } from "./dom.js";

const KEY = "backstay-theme";
const system = matchMedia("(prefers-color-scheme: dark)");
const current = () => localStorage.getItem(KEY) ?? (system.matches ? "dark" : "light");

/** Returns the function that switches it. */
export function followTheme(whenChanged) {
  const apply = () => {
    document.documentElement.dataset.theme = current();
    $("#theme").textContent = current() === "dark" ? "Light" : "Dark";
    whenChanged();
  };
  system.addEventListener("change", apply);
  apply();
  return () => {
    localStorage.setItem(KEY, current() === "dark" ? "light" : "dark");
    apply();
  };
}
