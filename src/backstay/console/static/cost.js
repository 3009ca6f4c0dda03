// What serving cost, where that went, and what tenants are charged.
import { h } from "./dom.js";
import { count, money, percent } from "./format.js";
import { bar, empty, pairs } from "./parts.js";

const MOST_TENANTS = 5;

export function cost({ serving, charges, currency, gaps }) {
  const { total } = charges;
  const paid = serving?.paid;
  if (paid == null && total.charge == null) {
    return empty("Nothing has a price yet. Set prices under ", h("code", "costs"), " in the config.");
  }
  const parts = Object.entries(serving?.parts ?? {}).filter(([, amount]) => amount > 0);
  const tenants = charges.by_tenant.toSorted((a, b) => b.charge - a.charge).slice(0, MOST_TENANTS);
  return [
    pairs("stats", { "GPUs cost": money(paid, currency), "Tenants are charged": money(total.charge, currency) }),
    h("ol.bars", parts.map(([part, amount]) =>
      bar(part === "answers" ? "info" : "idle", part, amount / paid, percent(amount / paid, 1)))),
    h("ul", tenants.map((one) => h(
      "li.row",
      h("b.grow", one.tenant || "no tenant"),
      h("small", `${count(one.input_tokens + one.output_tokens)} tokens, ${money(one.charge, currency)}`),
    ))),
    gaps.length > 0 && h("p", h("small", "Some records of this window are missing.")),
  ];
}
