// Requests to the server, with its token.

const KEY = "cerebro-token";

export class Refusal extends Error {
  constructor(status, detail) {
    super(detail);
    this.status = status;
  }
}

export const keepToken = (token) => localStorage.setItem(KEY, token.replace(/[^!-~]/g, ""));

export const pathOf = (search) => `/${encodeURIComponent(search)}`;

async function request(path, options = {}) {
  const headers = {
    Authorization: `Bearer ${localStorage.getItem(KEY) ?? ""}`,
    "Content-Type": "application/json",
  };
  const reply = await fetch(`api/v1/searches${path}`, { ...options, headers });
  if (reply.ok) return reply;
  const problem = await reply.json().catch(() => ({ detail: `The server said ${reply.status}.` }));
  throw new Refusal(reply.status, problem.detail);
}

export const get = async (path) =>
  (await request(path, { signal: AbortSignal.timeout(60_000) })).json();

export const post = async (path, body) =>
  (await request(path, { method: "POST", body: body && JSON.stringify(body) })).json();

export async function download(path) {
  const response = await request(path);
  const file = decodeURIComponent(response.headers.get("Content-Disposition").split("UTF-8''")[1]);
  const href = URL.createObjectURL(await response.blob());
  Object.assign(document.createElement("a"), { href, download: file }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}
