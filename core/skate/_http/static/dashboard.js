// Chooses the view, keeps it fresh and asks for the token. views.js draws.
import {VIEWS, h} from "./views.js";

const PAUSE_MS = 2000;
const [main, form, status] = ["main", "form", "#status"].map(selector => document.querySelector(selector));
let turn = 0;

class Unauthorized extends Error {}

async function get(path) {
  const token = sessionStorage.getItem("token");
  const reply = await fetch(`api/${path}`, {headers: token ? {Authorization: `Bearer ${token}`} : {}});
  if (reply.status === 401 || reply.status === 403) throw new Unauthorized(token ? await reply.text() : "");
  if (!reply.ok) throw new Error(await reply.text());
  return reply.json();
}

function address() {
  const query = new URLSearchParams(location.hash.slice(1));
  if (query.has("token")) {  // it is never sent, and is taken out of the browser's history
    sessionStorage.setItem("token", query.get("token"));
    query.delete("token");
    history.replaceState(null, "", `#${query}`);
  }
  return Object.fromEntries(query);
}

function show(parts, isNew) {
  if (!isNew && !getSelection().isCollapsed) return;  // someone is copying
  const old = main.querySelector(".log"), isAtEnd = !old || old.scrollHeight - old.scrollTop - old.clientHeight < 20;
  const top = old?.scrollTop;
  main.replaceChildren(...parts.flat(9).filter(Boolean));
  main.querySelector(".log")?.scrollTo(0, isAtEnd ? 1e9 : top);
}

async function run() {
  const mine = ++turn, query = address(), name = Object.hasOwn(VIEWS, query.view) ? query.view : "Overview";
  document.querySelector("nav").replaceChildren(...Object.keys(VIEWS).map(
    view => h("a", {href: `#view=${view}`, ariaCurrent: view === name ? "page" : null}, view)));
  for (let isNew = true; mine === turn; isNew = false) {
    const began = performance.now();
    try {
      const parts = isNew || !document.hidden ? await VIEWS[name](get, query) : null;
      if (mine !== turn) return;
      if (parts) show(parts, isNew);
      [status.textContent, form.hidden] = ["", true];
    } catch (error) {
      status.textContent = error instanceof TypeError ? "The cluster does not answer." : error.message;
      if (error instanceof Unauthorized) return main.replaceChildren(), form.hidden = false, form[0].focus();
    }
    // A cluster that is slow to answer is asked less often.
    await new Promise(wake => setTimeout(wake, Math.max(PAUSE_MS, 5 * (performance.now() - began))));
  }
}

form.addEventListener("submit", event => {
  event.preventDefault();
  sessionStorage.setItem("token", form[0].value.trim());
  run();
});
addEventListener("hashchange", run);
run();
