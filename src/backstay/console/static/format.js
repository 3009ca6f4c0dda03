// Numbers and times as people read them. What is unknown is a dash, and never zero.

const known = (write) => (value, ...rest) => (value == null ? "–" : write(value, ...rest));
const whole = new Intl.NumberFormat("en", { maximumFractionDigits: 0 });
const rough = new Intl.NumberFormat("en", { maximumSignificantDigits: 3 });
const time = new Intl.DateTimeFormat("en-GB", { timeStyle: "medium" });
const day = new Intl.DateTimeFormat("en-GB", { day: "numeric", month: "short" });

export const count = known(whole.format);
export const number = known((n) => (Math.abs(n) >= 100 ? whole : rough).format(n));
export const plural = (n, noun) => `${count(n)} ${noun}${n === 1 ? "" : "s"}`;
export const words = (code) => code.replaceAll("_", " ");
export const capital = (text) => text.charAt(0).toUpperCase() + text.slice(1);

/** Rounded down, so that a share short of all never reads 100%. */
export const percent = known((share, digits = 0) => {
  const scale = 10 ** digits;
  return `${Math.floor(share * 100 * scale + 1e-6) / scale}%`;
});

export const duration = known((s) => {
  if (s < 1) return `${s < 0.01 ? +(s * 1000).toFixed(1) : count(s * 1000)} ms`;
  if (s < 90) return `${number(s)} s`;
  if (s < 5400) return `${count(s / 60)} min`;
  return s < 172800 ? `${count(s / 3600)} h` : `${count(s / 86400)} days`;
});

export const since = (unixS) => duration(Math.max(1, Math.round(Date.now() / 1000 - unixS)));

export function clock(unixS) {
  const when = new Date(unixS * 1000);
  const isToday = when.toDateString() === new Date().toDateString();
  return (isToday ? "" : `${day.format(when)} `) + time.format(when);
}

export const money = known((text, currency) => {
  const amount = Number(text);
  const digits = { minimumFractionDigits: 2, maximumFractionDigits: amount < 1 ? 4 : 2 };
  return `${amount.toLocaleString("en", digits)} ${currency}`.trim();
});
