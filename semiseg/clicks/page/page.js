// Names of files and classes reach the page only through textContent, so they stay text.

const CLASS_KEYS = [..."1234567890qwetyiosdfghjklzcvm"];
const MODE_KEYS = { a: "ask", r: "review", b: "browse" };
const ARROWS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };
// An image's number means another file in another run, so the browser's cache must not outlive the page.
const VISIT = Date.now();
const $ = (id) => document.getElementById(id);

let state = null; // the server's
let mode = "ask";
let picked = null; // a point that the user chose, or the image being browsed
let reviewed = [];
let position = 0; // in `reviewed`, or among the images
let zoom = 0;
let showsPrediction = false;
let renaming = null;
let classesShown = "";
let busy = Promise.resolve();

// Requests run one after another, so a quick second key answers the question that follows the first.
function act(action, { keepsMessage = false } = {}) {
  busy = busy.then(async () => {
    try {
      await action();
      if (!keepsMessage) $("message").textContent = "";
    } catch (error) {
      $("message").textContent = error.message;
    }
    if (state) render();
  });
}

async function request(url, body) {
  const options = body && { method: "POST", headers: { "Content-Type": "application/json" }, body: JSON.stringify(body) };
  const response = await fetch(url, options).catch(() => {
    throw new Error("semiseg has stopped, so nothing more is saved. Start it again, and reload.");
  });
  const content = await response.json().catch(() => ({}));
  if (!response.ok) throw new Error(content.error ?? `The request failed (${response.status}).`);
  return content;
}

const point = () => picked ?? (mode === "review" ? reviewed[position] : state.questions[0]);

function closeUrl({ image, x, y, width, height }) {
  // Closer than 32 pixels, a small image is only a blur.
  const reach = Math.round(Math.max(32, Math.sqrt(width * height) / 12) * 1.6 ** -zoom);
  return `/images/${image}/close/${x}/${y}/${Math.min(4096, Math.max(6, reach))}?${VISIT}`;
}

const wholeUrl = ({ image }) => `/images/${image}/whole?${VISIT}`;

function setSource(id, url) {
  if ($(id).getAttribute("src") !== url) $(id).src = url;
}

function answer(index) {
  act(async () => {
    const asked = point();
    if (!asked || (index !== null && !state.classes[index])) return;
    const name = index === null ? null : state.classes[index].name;
    state = await request("/api/answer", { image: asked.image, x: asked.x, y: asked.y, name });
    if (mode === "browse") {
      picked = { ...picked, name };
    } else if (picked) {
      picked = null;
    } else if (mode === "review") {
      asked.name = name;
      position = Math.min(position + 1, reviewed.length - 1);
    }
  });
}

function undo() {
  act(async () => {
    state = await request("/api/undo", {});
    [mode, picked] = ["ask", null];
  });
}

function setMode(next) {
  act(async () => {
    const image = point()?.image ?? 0;
    if (next === "review") reviewed = await request("/api/review");
    picked = next === "browse" ? await request(`/api/images/${image}`) : null;
    [mode, position, showsPrediction] = [next, next === "browse" ? image : 0, next === "browse"];
  });
}

function step(by) {
  act(async () => {
    const count = { ask: 0, review: reviewed.length, browse: state.images }[mode];
    if (!count) return;
    position = (position + by + count) % count;
    picked = mode === "browse" ? await request(`/api/images/${position}`) : null;
  });
}

function moveTo(place) {
  act(() => {
    const from = point();
    if (!from) return;
    if (from.held_out) throw new Error("This image is kept for the score, so its points cannot be chosen.");
    const [x, y] = place(from);
    const within = (value, side) => Math.max(0, Math.min(side - 1, Math.floor(value)));
    picked = { ...from, name: undefined, x: within(x, from.width), y: within(y, from.height) };
  });
}

function editClass(name) {
  renaming = name;
  $("class-name").value = name ?? "";
  $("class-name").select();
  $("class-name").focus();
  render();
}

function element(tag, className, text) {
  return Object.assign(document.createElement(tag), { className, textContent: text ?? "" });
}

function renderClasses() {
  // Rebuilding the buttons would take the keyboard's focus, so only their counts change with an answer.
  const names = JSON.stringify(state.classes.map(({ name }) => name));
  if (names !== classesShown) {
    classesShown = names;
    $("classes").replaceChildren(
      ...state.classes.map(({ name, colour }, index) => {
        const [row, button, swatch] = [element("li", ""), element("button", "class"), element("span", "swatch")];
        const rename = element("button", "rename", "Rename");
        swatch.style.background = colour;
        button.append(element("kbd", "", CLASS_KEYS[index]?.toUpperCase()), swatch, element("span", "name", name), element("span", "count"));
        button.onclick = () => answer(index);
        rename.ariaLabel = `Rename or merge ${name}`;
        rename.onclick = () => editClass(name);
        row.append(button, rename);
        return row;
      }),
    );
  }
  document.querySelectorAll(".count").forEach((count, index) => (count.textContent = state.classes[index].count));
  $("class-label").textContent = renaming === null ? "New class (N)" : `Rename “${renaming}”. Another class's name merges the two.`;
  $("class-submit").textContent = renaming === null ? "Add" : "Rename";
}

function renderProgress() {
  const encoding = state.is_encoding ? ` ${state.encoded} of ${state.images} images are ready.` : "";
  $("progress").textContent = `${state.answers} answers, ${state.unsure} of them “cannot tell”.${encoding}`;
  $("command").textContent = state.command;
  const scores = state.scores;
  $("curve").toggleAttribute("hidden", scores.length < 2);
  if (!scores.length) {
    $("score").textContent = "The score appears once there are two classes and some held-out points.";
    return;
  }
  const [answers, miou, low, high] = scores.at(-1);
  const at = (column) => scores.map((row) => `${(280 * row[0]) / Math.max(1, answers)},${80 - 80 * row[column]}`);
  $("line").setAttribute("points", at(1).join(" "));
  $("interval").setAttribute("points", [...at(2), ...at(3).reverse()].join(" "));
  const basis = state.scored_points ? `, on ${state.scored_points} random points` : "";
  $("score").textContent = `Quick model's mIoU: ${miou.toFixed(2)}, likely ${low.toFixed(2)} to ${high.toFixed(2)}${basis}.`;
}

function promptFor(shown) {
  if (!shown && mode === "review") return "There is no answer to review yet.";
  if (!shown && state.has_model && state.is_outdated) return "Choosing the next points…";
  if (!shown) return state.is_encoding || !state.answers ? "Looking at the images…" : "No point is left to ask about. Browse to add your own.";
  if (!state.classes.length) return "What is at the point? Add it as your first class (N).";
  if (shown.name === undefined && mode === "browse") return "Click a spot that is wrong, and press its class's key.";
  if (shown.name === undefined) return picked ? "Your point: what is it?" : "What is at the centre of the ring?";
  const given = shown.name === null ? "You could not tell" : `You said “${shown.name}”`;
  return mode === "review" ? `${position + 1} of ${reviewed.length}, most doubted first. ${given}. Press a key to change it.` : `${given}.`;
}

function render() {
  const shown = point();
  renderClasses();
  renderProgress();
  $("prompt").textContent = promptFor(shown);
  $("pictures").hidden = !shown;
  $("undo").disabled = !state.answers;
  $("previous").hidden = $("next").hidden = mode === "ask";
  $("show-prediction").disabled = !state.has_model;
  $("show-prediction").ariaPressed = showsPrediction && state.has_model;
  document.querySelectorAll("[data-mode]").forEach((button) => (button.ariaPressed = button.dataset.mode === mode));
  if (!shown) return;
  setSource("close-image", closeUrl(shown));
  setSource("whole-image", wholeUrl(shown));
  $("whole").style.setProperty("--aspect", shown.width / shown.height);
  $("marker").style.left = `${(100 * (shown.x + 0.5)) / shown.width}%`;
  $("marker").style.top = `${(100 * (shown.y + 0.5)) / shown.height}%`;
  $("path").textContent = `${shown.path} at (${shown.x}, ${shown.y})`;
  const predictionUrl = `/images/${shown.image}/prediction?${VISIT}-${state.model}`;
  if (!showsPrediction || !state.has_model) {
    $("prediction").hidden = true;
    $("prediction").removeAttribute("src");
  } else if ($("prediction").getAttribute("src") !== predictionUrl) {
    $("prediction").hidden = true; // until it has loaded, or it would lie on the wrong image
    $("prediction").src = predictionUrl;
  }
  const next = state.questions[1];
  for (const url of next ? [closeUrl(next), wholeUrl(next)] : []) new Image().src = url;
}

const zoomBy = (by) => act(() => (zoom = Math.max(-3, Math.min(6, zoom + by))));
const togglePrediction = () => act(() => (showsPrediction = !showsPrediction));
const COMMANDS = {
  x: () => answer(null),
  u: undo,
  p: togglePrediction,
  n: () => editClass(null),
  "+": () => zoomBy(1),
  "=": () => zoomBy(1),
  "-": () => zoomBy(-1),
  ",": () => step(-1),
  ".": () => step(1),
  escape: () => setMode(mode),
};

document.addEventListener("keydown", (event) => {
  if (!state || event.ctrlKey || event.metaKey || event.altKey) return;
  const key = event.key.toLowerCase();
  if (event.target === $("class-name")) {
    if (key === "escape") {
      editClass(null);
      $("class-name").blur();
    }
    return;
  }
  if (event.key in ARROWS) {
    const [right, down] = ARROWS[event.key];
    const stride = ({ width, height }) => (event.shiftKey ? 1 : Math.ceil(Math.sqrt(width * height) / 60));
    moveTo((from) => [from.x + right * stride(from), from.y + down * stride(from)]);
  } else if (event.repeat) {
    return; // A key that is held down must not answer many questions.
  } else if (CLASS_KEYS.includes(key)) {
    answer(CLASS_KEYS.indexOf(key));
  } else if (key in MODE_KEYS) {
    setMode(MODE_KEYS[key]);
  } else if (key in COMMANDS) {
    COMMANDS[key]();
  } else {
    return;
  }
  event.preventDefault();
});

$("class-form").onsubmit = (event) => {
  event.preventDefault();
  const change = { old: renaming, name: $("class-name").value };
  [renaming, $("class-name").value] = [null, ""];
  $("class-name").blur();
  act(async () => (state = await request("/api/classes", change)));
};
$("whole").onclick = (event) => {
  const box = $("whole").getBoundingClientRect();
  moveTo(({ width, height }) => [(width * (event.clientX - box.left)) / box.width, (height * (event.clientY - box.top)) / box.height]);
};
$("prediction").onload = () => ($("prediction").hidden = !showsPrediction);
$("unsure").onclick = COMMANDS.x;
$("undo").onclick = undo;
$("show-prediction").onclick = togglePrediction;
$("zoom-in").onclick = COMMANDS["+"];
$("zoom-out").onclick = COMMANDS["-"];
$("previous").onclick = COMMANDS[","];
$("next").onclick = COMMANDS["."];
document.querySelectorAll("[data-mode]").forEach((button) => (button.onclick = () => setMode(button.dataset.mode)));

const refresh = () => act(async () => (state = await request("/api/state")), { keepsMessage: true });
refresh();
setInterval(refresh, 1000);
