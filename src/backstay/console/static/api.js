// Calls the admin port. The token travels in a header and never in a cookie, which a browser
// would also send for another site's page.

const KEY = "backstay-token";
const TIMEOUT_MS = 15000;

export const token = () => sessionStorage.getItem(KEY) ?? "";
export const keepToken = (value) => sessionStorage.setItem(KEY, value);

/** Throws an Error with the server's message, and its `status` and `code` if it answered. */
export async function call(path, query = {}, { method = "GET", bearer = token() } = {}) {
  const given = new URLSearchParams(Object.entries(query).filter(([, value]) => value));
  let reply;
  try {
    reply = await fetch(`api/${path}?${given}`, {
      method,
      headers: bearer ? { authorization: `Bearer ${bearer}` } : {},
      signal: AbortSignal.timeout(TIMEOUT_MS),
    });
  } catch {
    throw new Error("the admin port does not answer");
  }
  const body = await reply.json().catch(() => null);
  if (reply.ok && body !== null) return body;
  const error = new Error(body?.error?.message ?? `the admin port answered ${reply.status}`);
  throw Object.assign(error, { status: reply.status, code: body?.error?.code });
}
