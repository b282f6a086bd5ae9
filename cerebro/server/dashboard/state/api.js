// Requests to the server, with its token.

const TOKEN = "cerebro-token";
const PATIENCE_MS = 60_000;
const GATEWAY_STATUSES = [502, 504]; // a proxy's words for the server's silence

// The server's answer that it will not do something. Any other error means that no answer came.
export class Refusal extends Error {
  constructor(status, detail) {
    super(detail);
    this.status = status;
  }
}

// A token is this tab's alone until the server has taken it, so an old link signs no tab out.
export const offerToken = (token) => sessionStorage.setItem(TOKEN, token.replace(/[^!-~]/g, ""));

export const pathOf = (search) => `/${encodeURIComponent(search)}`;

function noReply() {
  throw new Error("No reply came from the server. You can try again: it will not be done twice.");
}

async function request(path, { key = "", ...options } = {}) {
  const offered = sessionStorage.getItem(TOKEN);
  const headers = {
    Authorization: `Bearer ${offered ?? localStorage.getItem(TOKEN) ?? ""}`,
    "Content-Type": "application/json",
    "Idempotency-Key": key,
  };
  const reply = await fetch(`api/v1/searches${path}`, { ...options, headers }).catch(noReply);
  if (offered !== null && (reply.ok || reply.status === 401)) {
    if (offered === sessionStorage.getItem(TOKEN)) sessionStorage.removeItem(TOKEN);
    if (!reply.ok) return request(path, { key, ...options });
    localStorage.setItem(TOKEN, offered);
  }
  if (reply.ok) return reply;
  if (reply.status === 401) throw new Refusal(401, "Nothing was done. Sign in, and try it again.");
  if (GATEWAY_STATUSES.includes(reply.status)) noReply();
  const problem = await reply.json().catch(() => ({ detail: `The server said ${reply.status}.` }));
  throw new Refusal(reply.status, problem.detail);
}

// A body that breaks off counts as no reply.
const textFrom = async (path, options) => (await request(path, options)).text().catch(noReply);

// `signal`, if it is given, withdraws the request.
export const getText = (path, signal) =>
  textFrom(path, {
    signal: AbortSignal.any([AbortSignal.timeout(PATIENCE_MS), signal].filter(Boolean)),
  });

export const get = async (path, signal) => JSON.parse(await getText(path, signal));

// `options` may have a `signal` that withdraws the request, and a `key` that makes it safe to
// repeat.
export const post = async (path, body, options) =>
  JSON.parse(
    await textFrom(path, { ...options, method: "POST", body: body && JSON.stringify(body) }),
  );

export async function download(path) {
  const reply = await request(path);
  const file = decodeURIComponent(reply.headers.get("Content-Disposition").split("UTF-8''")[1]);
  const href = URL.createObjectURL(await reply.blob().catch(noReply));
  Object.assign(document.createElement("a"), { href, download: file }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}
