// Forms with data-api call the JSON API, and parts with data-live follow the node.
"use strict";

const REFRESH_MS = 1500;
const LISTS = ["exclude", "include"];
// Only the result that this page first offered is approved: a newer one has not been read.
let firstOffered = document.querySelector("input[name=result]")?.value;
let hiding;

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
  if (values.result) values.result = firstOffered;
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
  if (!response.ok) return say(answer.detail + (values.result ? " Reload this page." : ""), "alert");
  if (values.result) firstOffered = undefined;
  say(answer.message, "clear");
  form.reset();
  await refresh();
}

async function refresh() {
  const response = await fetch(location.href).catch(() => null);
  if (response?.redirected) return location.assign(response.url); // the login has ended
  if (response?.status === 404) return location.assign("/"); // the case has
  document.getElementById("offline").hidden = Boolean(response?.ok);
  if (!response?.ok) return;
  const fresh = new DOMParser().parseFromString(await response.text(), "text/html");
  for (const part of document.querySelectorAll("[data-live]")) {
    const now = fresh.getElementById(part.id);
    if (now && now.innerHTML !== part.innerHTML) part.replaceChildren(...now.childNodes);
  }
  firstOffered ??= document.querySelector("input[name=result]")?.value;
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
if (document.querySelector("[data-live]")) setTimeout(follow, REFRESH_MS);
