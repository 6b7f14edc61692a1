"use strict";
// Names and paths reach the page only through textContent, so they stay text.
const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const typical = new Map(data.typical);
const hasPictures = document.body.classList.contains("pictures");
const items = [];
const itemsOfRow = new Map();
const KEYS = { a: "accept", s: "keep", c: "choose", x: "leave", g: "group" };
const MOVES = { j: 1, k: -1 };
const MOST_OFFERED = 200;
const MOST_PICTURED = 4;
let current = null;
let counting;

// The browser's storage has an entry for each row, so that two tabs never write over each other's decisions.
// A choice is a label, or the empty text to leave the image out. Null takes back one that has been saved.
const forgetful = new Map();
const stored = {
  get: (key) => (forgetful.has(key) ? forgetful.get(key) : guarded(() => JSON.parse(localStorage.getItem(`${data.store}:${key}`)))),
  set(key, value) {
    if (!guarded(() => localStorage.setItem(`${data.store}:${key}`, JSON.stringify(value)) ?? true)) forgetful.set(key, value);
  },
};
const choiceOf = (row) => stored.get(row)?.label ?? null;
const steps = guarded(() => JSON.parse(sessionStorage.getItem(data.store))) ?? []; // this tab's, for undoing

function guarded(use) {
  try {
    return use();
  } catch {
    byId("forgetful").hidden = false;
  }
}

// Another review of the same cache may have shown rows that this one does not.
function entries() {
  const keys = (guarded(() => Object.keys(localStorage)) ?? []).filter((key) => key.startsWith(`${data.store}:`));
  const rows = new Set([...keys.map((key) => key.slice(data.store.length + 1)), ...forgetful.keys()].map(Number));
  return [...rows].filter(Number.isInteger).sort((a, b) => a - b).map((row) => ({ row, ...stored.get(row) }));
}

function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children.filter(Boolean));
  return made;
}

const note = (text) => element("div", { className: "note", textContent: text });
const picture = (row, alt) => data.pictures[row] && element("img", { row, alt });

// An item gets its pictures when it comes near the screen. Setting thousands at once would take seconds.
const nearing = new IntersectionObserver((entries) => {
  for (const { target } of entries.filter((entry) => entry.isIntersecting)) {
    target.querySelectorAll("img").forEach((image) => (image.src = data.pictures[image.row]));
    nearing.unobserve(target);
  }
}, { rootMargin: "150% 0px" });

function button(action, text) {
  const made = element("button", { textContent: text, tabIndex: -1 });
  made.dataset.action = action;
  return made;
}

function classCell(title, name, remark) {
  if (!name) return element("td");
  const examples = (typical.get(name) ?? []).map((row) => picture(row, `A typical ${name}`));
  const heading = hasPictures && element("span", { className: "note", textContent: `${title} ` });
  const strip = examples.some(Boolean) && element("div", { className: "typical" }, ...examples);
  return element("td", {}, heading, element("strong", { textContent: name }), strip, remark && note(remark));
}

function item(row, cells, { suggested, mayKeep, group, copies } = {}) {
  const { path } = data.images[row];
  const name = element("div", { className: hasPictures ? "path note" : "path", textContent: path });
  const actions = [
    suggested && button("accept", "Accept"),
    mayKeep && button("keep", "Keep"),
    copies && button("only", "Keep this one"),
    button("choose", "Class…"),
    button("leave", "Leave out"),
    button("clear", "Clear"),
  ];
  const decision = element("div", { className: "decision" });
  const last = element("td", {}, element("div", { className: "actions" }, ...actions), decision);
  const made = element("tr", { className: "item", tabIndex: 0 }, element("td", {}, picture(row, path), name), ...cells, last);
  Object.assign(made, { row, suggested, group, copies, decision, place: items.length });
  items.push(made);
  nearing.observe(made);
  itemsOfRow.set(row, [...(itemsOfRow.get(row) ?? []), made]);
  show(made);
  return made;
}

function table(titles, rows, className = "") {
  const header = element("tr", {}, ...["Image", ...titles, "Decision"].map((title) => element("th", { textContent: title })));
  return rows.length ? element("table", { className }, element("thead", {}, header), element("tbody", {}, ...rows)) : "";
}

function build() {
  byId("suspects")?.append(table(["Label", "Suggested"], data.suspects.map(([row, suggested, chance]) => {
    const remark = `${Math.min(99, Math.round(100 * chance))}% that the label is wrong`;
    const cells = [classCell("Labelled", data.images[row].label), classCell("Suggested", suggested, remark)];
    return item(row, cells, { suggested, mayKeep: true });
  })));
  for (const rows of data.duplicates) {
    const images = rows.map((row) => data.images[row]);
    const labels = new Set(images.map((image) => image.label).filter(Boolean));
    const splits = new Set(images.map((image) => image.split));
    const faults = [labels.size > 1 && "under different labels", splits.has("train") && splits.has("test") && "in training and in test"];
    const title = [`${rows.length} images`, ...faults.filter(Boolean)].join(", ");
    const tiles = rows.map((row, at) => {
      const where = note(images[at].split === "aside" ? "not learned until you decide" : images[at].split);
      return item(row, [element("td", {}, element("strong", { textContent: images[at].label }), where, note(data.sizes[row]))], { copies: rows });
    });
    byId("duplicates").append(element("h3", { textContent: title }), table(["Label"], tiles, "tiles"));
  }
  byId("picks")?.append(table(["Suggested"], data.picks.map(([row, suggested]) => item(row, [classCell("Suggested", suggested)], { suggested })), typical.size ? "" : "tiles"));
  data.groups.forEach((group, at) => {
    const all = element("button", { textContent: "Label all…", onclick: () => labelGroup(group) });
    byId("groups").append(element("h3", {}, `Group ${at + 1}: ${group.length} images`, all), table([], group.map((row) => item(row, [], { group })), "tiles"));
  });
}

function show(one) {
  const label = choiceOf(one.row);
  one.classList.toggle("labelled", Boolean(label));
  one.classList.toggle("left-out", label === "");
  const isKept = label === data.images[one.row].label;
  one.decision.textContent = label === null ? "" : label === "" ? "Left out" : `${isKept ? "Stays" : "Now"} ${label}`;
}

// The command is shown only while the latest save has every decision.
function showAll(rows) {
  rows.forEach((row) => itemsOfRow.get(row)?.forEach(show));
  const all = entries();
  const decided = all.filter(({ label }) => label !== null).length;
  const saves = stored.get("saves");
  byId("count").textContent = `${decided} decided`;
  byId("save").disabled = !decided && !all.some(({ wasSaved }) => wasSaved);
  byId("clear").disabled = !decided;
  byId("undo").disabled = !steps.length;
  byId("next").hidden = !saves?.isCurrent;
  byId("command").textContent = saves ? `icon extract --corrections ${fileName(saves)} --out ${data.out}` : "";
}

function write(changes) {
  for (const [row, label] of changes) {
    const { path, content, label: was } = data.images[row] ?? {};
    stored.set(row, { path, content, was, ...stored.get(row), label });
  }
  if (stored.get("saves")) stored.set("saves", { ...stored.get("saves"), isCurrent: false });
  guarded(() => sessionStorage.setItem(data.store, JSON.stringify(steps)));
  showAll(changes.map(([row]) => row));
}

// Copies of one file are one image to the cache, so a label goes to all of them, and leaves them all when it is cleared.
function decide(changes, item = current) {
  const all = new Map(changes);
  const contentOf = (row) => data.images[row]?.content;
  const spreads = ([row, label]) => contentOf(row) && (label ?? choiceOf(row));
  const labels = new Map(changes.filter(spreads).map(([row, label]) => [contentOf(row), label]));
  for (const row of itemsOfRow.keys()) {
    if (labels.has(contentOf(row)) && !all.has(row) && choiceOf(row) !== "") all.set(row, labels.get(contentOf(row)));
  }
  steps.push({ place: item?.place, before: [...all.keys()].map((row) => [row, choiceOf(row)]) });
  write([...all]);
}

function undo() {
  const step = steps.pop();
  if (!step) return;
  write(step.before);
  moveTo(items[step.place]);
}

// Enter takes only a known class, so that a slip of the fingers makes no new one.
function ask(question, rows, then) {
  const known = [...new Set([...data.classes, ...entries().map(({ label }) => label)].filter(Boolean))];
  const plain = (name) => name.normalize().toLowerCase().replace(/[\s_]/g, "");
  const [chooser, input, create] = ["chooser", "name", "create"].map(byId);
  const choose = (label) => {
    chooser.close();
    then(label);
  };
  let match;
  input.oninput = () => {
    const typed = input.value.trim();
    const same = known.find((name) => name === typed) ?? known.find((name) => plain(name) === plain(typed));
    const begun = known.filter((name) => plain(name).startsWith(plain(typed)));
    match = same ?? (typed && begun.length === 1 ? begun[0] : undefined);
    const offered = known.filter((name) => plain(name).includes(plain(typed))).slice(0, MOST_OFFERED);
    byId("classes").replaceChildren(...offered.map((name) => element("button", { textContent: name, onclick: () => choose(name) })));
    byId("hint").textContent = match ? `Enter gives ${match}.` : offered.length ? "Choose a class, or type its name." : "No class has this name.";
    create.hidden = !typed || Boolean(same);
    create.textContent = `Make “${typed}” a new class`;
    create.onclick = () => choose(typed);
  };
  input.onkeydown = (event) => {
    if (event.key !== "Enter" || event.isComposing) return;
    event.preventDefault();
    if (match) choose(match);
  };
  const pictures = rows.map((row) => data.pictures[row]).filter(Boolean).slice(0, MOST_PICTURED);
  byId("shown").replaceChildren(...pictures.map((src) => element("img", { src, alt: "" })));
  byId("question").textContent = question;
  input.value = "";
  input.oninput();
  chooser.showModal();
}

// What was decided for single images stays. If all are decided, the group's label is being changed.
function labelGroup(group) {
  const open = group.filter((row) => choiceOf(row) === null);
  const rows = open.length ? open : group.filter(choiceOf);
  const first = itemsOfRow.get(group[0]).at(-1);
  ask(`The class of ${rows.length} of this group's images`, rows, (label) => decide(rows.map((row) => [row, label]), first));
}

function moveTo(one) {
  one?.focus({ preventScroll: true });
  one?.scrollIntoView({ block: "nearest" });
}

// At least half of it, or of the screen where it is taller than that.
function isInView(one) {
  const { top, bottom, height } = one.getBoundingClientRect();
  const under = document.querySelector("header").getBoundingClientRect().bottom;
  return Math.min(bottom, innerHeight) - Math.max(top, under) > Math.min(height, innerHeight - under) / 2;
}

function act(one, action, thenMove) {
  const { label, path } = data.images[one.row];
  const done = (...changes) => {
    decide(changes, one);
    moveTo(items[one.place + Number(thenMove)] ?? one);
  };
  if (action === "accept" && one.suggested) done([one.row, one.suggested]);
  if (action === "keep" && label) done([one.row, label]);
  if (action === "choose") ask(`The class of ${path}`, [one.row], (name) => done([one.row, name]));
  if (action === "leave") done([one.row, ""]);
  if (action === "clear") done([one.row, null]);
  if (action === "only") done(...one.copies.map((row) => [row, row === one.row ? choiceOf(row) || null : ""]));
  if (action === "group" && one.group) labelGroup(one.group);
}

// Each save has a name of its own. A browser would number a second one, and the command would apply the first.
const fileName = ({ page, count }) => `corrections-${page}-${count}.csv`;

// An apostrophe keeps a spreadsheet from taking a name for a formula, and the byte-order mark tells it the encoding.
function save() {
  const { page = `p${Math.random().toString(36).slice(2, 7)}`, count = 0 } = stored.get("saves") ?? {};
  const saves = { page, count: count + 1, isCurrent: true };
  const cell = (text) => `"${text.replace(/^(?=\s*[=+\-@]|[\t\r])/, "'").replaceAll('"', '""')}"`;
  const yes = (truth) => (truth ? "yes" : "");
  const lines = ["\ufeffpath,label,leave_out,was,content,new_class,undo,save"];
  const files = Map.groupBy(Object.values(data.images), ({ content }) => content);
  for (const { row, ...entry } of entries().filter(({ label, wasSaved }) => label !== null || wasSaved)) {
    const { path, label, was } = entry;
    // One of several copies goes by its path alone, so that it can never be taken for the one that stays.
    const content = label === "" && files.get(entry.content)?.length > 1 ? "" : entry.content;
    const marks = [yes(label && !data.classes.includes(label)), yes(label === null), `${page}-${saves.count}`];
    lines.push([path, label ?? "", yes(label === ""), was, content, ...marks].map(cell).join(","));
    stored.set(row, { ...entry, wasSaved: true });
  }
  stored.set("saves", saves);
  const file = new Blob(lines.map((line) => `${line}\r\n`), { type: "text/csv" });
  element("a", { href: URL.createObjectURL(file), download: fileName(saves) }).click();
  showAll([]);
}

// A key never acts on an image that is out of sight. It first goes to one that is on the screen.
function onKey(event) {
  const key = event.key.toLowerCase();
  if (byId("chooser").open || event.ctrlKey || event.metaKey || event.altKey) return;
  if (!(key in KEYS || key in MOVES || key === "u")) return;
  event.preventDefault();
  if (event.repeat && !(key in MOVES)) return;
  if (key === "u") undo();
  else if (!current || !isInView(current)) moveTo(items.find(isInView) ?? items.find((one) => one.getBoundingClientRect().top > 0));
  else if (key in MOVES) moveTo(items[current.place + MOVES[key]]);
  else act(current, KEYS[key], true);
}

document.addEventListener("focusin", ({ target }) => (current = target.closest(".item") ?? current));
document.addEventListener("click", ({ target }) => target.dataset.action && act(target.closest(".item"), target.dataset.action, false));
document.addEventListener("keydown", onKey);
addEventListener("storage", ({ key }) => {
  itemsOfRow.get(Number(key?.slice(data.store.length + 1)))?.forEach(show);
  clearTimeout(counting);
  counting = setTimeout(showAll, 50, []);
});
byId("save").onclick = save;
byId("undo").onclick = undo;
byId("clear").onclick = () => decide(entries().map(({ row }) => [row, null]), null);
byId("cancel").onclick = () => byId("chooser").close();
// The bar at the top grows on a narrow screen, and a heading must not land under it.
new ResizeObserver(([{ target }]) => document.documentElement.style.setProperty("--header", `${target.offsetHeight}px`)).observe(document.querySelector("header"));
build();
showAll([]);
