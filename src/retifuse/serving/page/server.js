// Calls to the API, with the token where the server asks for one.
import { $ } from "./dom.js";

let token = "";
let asking = null;

function askForToken() {
  asking ??= new Promise((resolve) => {
    $("login").addEventListener("close", resolve, { once: true });
    $("login").showModal();
  }).then(() => {
    token = $("token").value.trim();
    asking = null;
  });
  return asking;
}

export async function call(path, field, file, name) {
  const body = file && new FormData();
  body?.append(field, file, name);
  for (;;) {
    const headers = token ? { Authorization: `Bearer ${token}` } : {};
    const response = await fetch(path, { method: file ? "POST" : "GET", body, headers });
    if (response.ok) return response.json();
    if (response.status === 401) await askForToken();
    else if (response.status === 503) await new Promise((resume) => setTimeout(resume, 2000));
    else throw Object.assign(new Error((await response.json()).detail), { isFinal: true });
  }
}
