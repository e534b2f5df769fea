// The slice viewer. The node cuts the planes, and the window and the blend are applied here.
"use strict";

const UNKNOWN = -32768;
// They add up to white, so that where the two images agree an even blend is grey.
const CT_TINT = [0, 0.5, 1];
const SCAN_TINT = [1, 0.5, 0];

const canvas = document.getElementById("image");
const form = document.getElementById("controls");
const given = form.elements;
const pan = { x: 0, y: 0 };
let slice, wanted, loading = false, stale = false;

function decoded(base64) {
  return base64 && new Int16Array(Uint8Array.from(atob(base64), (letter) => letter.charCodeAt(0)).buffer);
}

// One request at a time, always for the latest wish, so that fast scrolling builds no queue.
async function load() {
  stale = true;
  if (loading) return;
  loading = true;
  try {
    while (stale) {
      stale = false;
      await fetchSlice();
    }
  } catch (error) {
    slice = undefined; // an old slice must not pass for the one that was asked for
    document.getElementById("position").textContent = error.message;
    draw();
  }
  loading = false;
}

async function fetchSlice() {
  const scan = given.series.selectedOptions[0];
  given.deformed.disabled = !("registered" in scan.dataset);
  if (given.deformed.disabled) given.deformed.checked = false;
  given.blend.disabled = given.tinted.disabled = !scan.value;
  const deformed = given.deformed.checked;
  const asked = { plane: given.plane.value, index: wanted, series: scan.value, roi: given.roi.value, deformed };
  const query = new URLSearchParams(Object.entries(asked).filter(([, value]) => value !== undefined && value !== ""));
  const response = await fetch(`${form.dataset.source}?${query}`);
  if (response.status === 401) return location.reload(); // which leads to the login
  const answer = await response.json();
  if (!response.ok) throw new Error(answer.detail);
  slice = { ...answer, ct: decoded(answer.ct), scan: decoded(answer.scan) };
  given.index.max = slice.count - 1;
  if (!stale) given.index.value = wanted = slice.index;
  const axis = { axial: "z", coronal: "y", sagittal: "x" }[slice.plane];
  const where = `Slice ${slice.index + 1} of ${slice.count}, ${axis} = ${slice.position_mm.toFixed(1)} mm`;
  document.getElementById("position").textContent = where;
  const placed = deformed ? "our deformable registration" : scan.dataset.placed;
  document.getElementById("placed").textContent = scan.value ? `Placed by ${placed}.` : "";
  draw();
}

function blended() {
  const width = Math.max(Number(given.width.value), 1);
  const low = Number(given.level.value) - width / 2;
  const grey = (hu) => 255 * Math.min(Math.max((hu - low) / width, 0), 1);
  const blend = slice.scan ? given.blend.value / 100 : 0;
  const colour = given.tinted.checked ? 1 - Math.abs(2 * blend - 1) : 0;
  const shares = [0, 1, 2].map((k) => blend + (colour * (SCAN_TINT[k] - CT_TINT[k])) / 2);
  const image = new ImageData(slice.columns, slice.rows);
  for (let pixel = 0; pixel < slice.ct.length; pixel++) {
    const ct = grey(slice.ct[pixel]);
    const seen = slice.scan && slice.scan[pixel] !== UNKNOWN;
    const scan = seen ? grey(slice.scan[pixel]) : 0;
    for (let k = 0; k < 3; k++) image.data[4 * pixel + k] = ct + shares[k] * (scan - ct);
    image.data[4 * pixel + 3] = 255;
  }
  const sheet = new OffscreenCanvas(slice.columns, slice.rows);
  sheet.getContext("2d").putImageData(image, 0, 0);
  return sheet;
}

function draw() {
  const pen = canvas.getContext("2d");
  const { width, height } = canvas;
  pen.clearRect(0, 0, width, height);
  if (!slice) return;
  const zoom = given.zoom.value * Math.min(width / slice.columns, height / slice.rows);
  const left = width / 2 + zoom * (pan.x - slice.columns / 2);
  const top = height / 2 + zoom * (pan.y - slice.rows / 2);
  pen.drawImage(blended(), left, top, zoom * slice.columns, zoom * slice.rows);
  Object.assign(pen, { strokeStyle: "#f0e442", lineWidth: 1.5 });
  for (const line of slice.outline) {
    pen.beginPath();
    for (const [column, row] of line) pen.lineTo(left + zoom * (column + 0.5), top + zoom * (row + 0.5));
    pen.stroke();
  }

  Object.assign(pen, { strokeStyle: "black", fillStyle: "white", lineWidth: 4, font: "bold 18px sans-serif" });
  Object.assign(pen, { textAlign: "center", textBaseline: "middle" });
  const write = (words, x, y) => [pen.strokeText(words, x, y), pen.fillText(words, x, y)];
  const places = [[14, height / 2], [width - 14, height / 2], [width / 2, 16], [width / 2, height - 16]];
  places.forEach(([x, y], side) => write(slice.sides[side], x, y));
  const barMm = [100, 50, 20, 10].find((mm) => (mm * zoom) / slice.step_mm < width / 4) ?? 5;
  pen.fillRect(16, height - 16, (barMm * zoom) / slice.step_mm, 4);
  Object.assign(pen, { textAlign: "left", font: "14px sans-serif" });
  write(`${barMm} mm`, 16, height - 28);
}

function scroll(event, steps) {
  event.preventDefault();
  if (!slice || wanted === undefined) return;
  given.index.value = wanted = Math.min(Math.max(wanted + steps, 0), slice.count - 1);
  load();
}

canvas.addEventListener("wheel", (event) => scroll(event, -Math.sign(event.deltaY)), { passive: false });
canvas.addEventListener("keydown", (event) => {
  const steps = { ArrowUp: 1, ArrowRight: 1, ArrowDown: -1, ArrowLeft: -1, PageUp: 10, PageDown: -10 }[event.key];
  if (steps) scroll(event, steps);
});
canvas.addEventListener("pointerdown", (event) => canvas.setPointerCapture(event.pointerId));
canvas.addEventListener("pointermove", ({ buttons, shiftKey, movementX, movementY }) => {
  if (!buttons || !slice) return;
  if (shiftKey) {
    const zoom = given.zoom.value * Math.min(canvas.clientWidth / slice.columns, canvas.clientHeight / slice.rows);
    pan.x += movementX / zoom;
    pan.y += movementY / zoom;
  } else {
    given.width.value = Math.max(Math.round(Number(given.width.value) + 4 * movementX), 1);
    given.level.value = Math.round(Number(given.level.value) + 2 * movementY);
    given.preset.selectedIndex = -1;
  }
  draw();
});
form.addEventListener("submit", (event) => event.preventDefault());
form.addEventListener("input", ({ target: { name, value } }) => {
  if (name === "preset") [given.level.value, given.width.value] = value.split(",");
  if (name === "level" || name === "width") given.preset.selectedIndex = -1;
  if (name === "index") wanted = Number(value);
  if (name === "plane" || (name === "roi" && value)) wanted = undefined;
  if (name === "plane" || (name === "zoom" && value === "1")) pan.x = pan.y = 0;
  ["index", "plane", "roi", "series", "deformed"].includes(name) ? load() : draw();
});
load();
