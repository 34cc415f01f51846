// Calls to the API: with the token, and repeated while the server cannot be reached.
import { warn, withdraw } from "./alerts.js";
import { $, ask, pause } from "./dom.js";

export const RETRY_MILLISECONDS = 1500;
const TEMPORARY_STATUSES = [408, 429, 502, 503, 504];
let asking = null;
let calls = 0;

// The address that `retifuse serve` prints ends in its token. Other open tabs get it too, so that
// their unsaved readings go through after a restart of the server.
const otherTabs = new BroadcastChannel("token");
otherTabs.onmessage = ({ data }) => useToken(data);
addEventListener("hashchange", takeTokenFromAddress);
takeTokenFromAddress();

function takeTokenFromAddress() {
  if (!location.hash.startsWith("#token=")) return;
  useToken(location.hash);
  otherTabs.postMessage(location.hash);
  history.replaceState(null, "", location.pathname);
}

// `text` is a token, or an address that ends in one.
function useToken(text) {
  sessionStorage.token = text.split("#token=").at(-1).trim();
  $("login").close();
}

async function askForToken() {
  asking ??= ask($("login")).then((isGiven) => {
    if (isGiven) useToken($("token").value);
    $("token").value = "";
    asking = null;
  });
  await asking;
}

// One try. An error that `isTemporary` is worth another.
export async function attempt(path, { json, ...options } = {}) {
  if (json !== undefined) Object.assign(options, { method: "POST", body: JSON.stringify(json) });
  for (;;) {
    const { token } = sessionStorage;
    const headers = json === undefined ? {} : { "Content-Type": "application/json" };
    if (token) headers.Authorization = `Bearer ${token}`;
    let response, body;
    try {
      response = await fetch(`v1/${path}`, { ...options, headers });
      body = await response.blob();
    } catch (error) {
      if (error.name === "AbortError") throw error;
      throw Object.assign(new Error("The server does not answer."), { isTemporary: true });
    }
    const { ok, status } = response;
    const content = body.type === "application/json" ? JSON.parse(await body.text()) : body;
    if (ok) return options.withHeaders ? [content, response.headers] : content;
    if (status !== 401) {
      const text = typeof content.detail === "string" ? content.detail : `The server answers with error ${status}.`;
      throw Object.assign(new Error(text), { status, isTemporary: TEMPORARY_STATUSES.includes(status) });
    }
    if (token === sessionStorage.token) await askForToken();
  }
}

// The bar shows the latest trouble, until each caller that had one has got through.
const troubled = new Set();

export function setTrouble(caller, error) {
  if (error) {
    troubled.add(caller);
    warn("server", `${error.message} The page keeps trying, and will continue by itself.`);
  } else if (troubled.delete(caller) && !troubled.size) withdraw("server");
}

export async function call(path, options) {
  const caller = ++calls;
  try {
    for (;;) {
      try {
        return await attempt(path, options);
      } catch (error) {
        if (!error.isTemporary) throw error;
        setTrouble(caller, error);
        await pause(RETRY_MILLISECONDS);
      }
    }
  } finally {
    setTrouble(caller, null);
  }
}
