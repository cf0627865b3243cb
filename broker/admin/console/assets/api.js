// URLs are relative, so the console works under any prefix. The token lasts as long as the tab.

const tokenKey = `ferry-token:${location.pathname}`;

export const setToken = (token) => sessionStorage.setItem(tokenKey, token);

export const hasToken = () => sessionStorage.getItem(tokenKey) != null;

export class Unauthorized extends Error {}

async function call(path, options) {
  const headers = { "Content-Type": "application/json" };
  if (hasToken()) headers.Authorization = `Bearer ${sessionStorage.getItem(tokenKey)}`;
  const response = await fetch(`api/${path}`, { ...options, headers });
  if (response.ok) return response;
  const reason = (await response.text()).trim();
  throw response.status === 401 ? new Unauthorized(reason) : Object.assign(new Error(reason), { status: response.status });
}

export async function get(path, query, signal) {
  return (await call(`${path}?${new URLSearchParams(query)}`, { signal })).json();
}

// post yields each line of an answer as it arrives.
export async function* post(path, request, signal) {
  const response = await call(path, { method: "POST", body: JSON.stringify(request), signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = "", chunk; !(chunk = await reader.read()).done; ) {
    const lines = (rest + chunk.value).split("\n");
    rest = lines.pop();
    yield* lines.map((line) => JSON.parse(line));
  }
}
