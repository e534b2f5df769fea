// Forms with data-api call the JSON API, and parts with data-live follow the node.
"use strict";

const REFRESH_MS = 1500;
const LISTS = ["exclude", "include"];
let hiding;

// An approval is of the result whose report this tab last opened or, failing that, which it first offered.
function seenResult() {
  const offered = document.querySelector("input[name=result]")?.value;
  if (offered && !sessionStorage.getItem(location.pathname)) sessionStorage.setItem(location.pathname, offered);
  return sessionStorage.getItem(location.pathname);
}

function say(words, level) {
  const outcome = document.getElementById("outcome");
  Object.assign(outcome, { textContent: words, className: `banner ${level}`, hidden: false });
  clearTimeout(hiding);
  if (level === "clear") hiding = setTimeout(() => (outcome.hidden = true), 5000);
}

function valuesOf(form) {
  const values = {};
  for (const { name, value, type } of form.elements) {
    if (!name || !value.trim()) continue;
    values[name] = type === "number" ? Number(value) : LISTS.includes(name) ? [value.trim()] : value;
  }
  return values;
}

function addressAfter(form) {
  if (form.dataset.then !== "next") return form.dataset.then;
  const next = new URLSearchParams(location.search).get("next");
  return /^\/\w[\w./-]*$/.test(next) ? next : "/";
}

async function submit(form) {
  const file = form.querySelector("input[type=file]")?.files[0];
  const values = valuesOf(form);
  if ("needsAValue" in form.dataset && !Object.keys(values).length) return say("Give a value first.", "caution");
  if (values.result && values.result !== seenResult()) return say("There is a newer result. Open its report first.", "alert");
  if (form.dataset.confirm && !confirm(form.dataset.confirm)) return;
  const response = await fetch(form.dataset.api, {
    method: form.dataset.method ?? "POST",
    headers: {
      "Content-Type": file ? "application/octet-stream" : "application/json",
      "X-CSRF-Token": document.querySelector("meta[name=csrf-token]").content,
    },
    body: file ?? JSON.stringify(values),
  });
  const answer = await response.json();
  if (form.dataset.then && (response.ok || form.dataset.then === "/login")) return location.assign(addressAfter(form));
  if (!response.ok) return say(answer.detail, "alert");
  if (values.result) sessionStorage.removeItem(location.pathname);
  say(answer.message, "clear");
  form.reset();
  await refresh();
}

async function refresh() {
  const response = await fetch(location.href).catch(() => null);
  if (response?.redirected) return location.assign(response.url); // the login has ended
  if (response?.status === 404) return location.reload(); // the case has, as its page will say
  document.getElementById("offline").hidden = Boolean(response?.ok);
  if (!response?.ok) return;
  const fresh = new DOMParser().parseFromString(await response.text(), "text/html");
  for (const part of document.querySelectorAll("[data-live]")) {
    const now = fresh.getElementById(part.id);
    if (now && now.innerHTML !== part.innerHTML) part.replaceChildren(...now.childNodes);
  }
  document.querySelector("meta[name=csrf-token]").content = fresh.querySelector("meta[name=csrf-token]").content;
  seenResult();
}

async function follow() {
  try {
    if (!document.hidden) await refresh();
  } finally {
    setTimeout(follow, REFRESH_MS);
  }
}

document.addEventListener("submit", (event) => {
  if (!event.target.dataset.api) return;
  event.preventDefault();
  submit(event.target).catch(() => say("The node did not answer. Check whether it was done.", "alert"));
});
for (const kind of ["click", "auxclick", "contextmenu"]) {
  document.addEventListener(kind, ({ target }) => {
    if (target.dataset?.result) sessionStorage.setItem(location.pathname, target.dataset.result);
  });
}
seenResult();
if (document.querySelector("[data-live]")) setTimeout(follow, REFRESH_MS);
