"use strict";
// Names and paths reach the page only through textContent, so they stay text.
const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const typical = new Map(data.typical);
const hasPictures = document.body.classList.contains("pictures");
const items = [];
const itemsOfRow = new Map();
let current = null;

// From a row to its line of the CSV. An empty label leaves the image out.
let choices = new Map();
withStorage(() => (choices = new Map(JSON.parse(localStorage.getItem(data.store)))));

function withStorage(use) {
  try {
    use();
  } catch {
    byId("forgetful").hidden = false;
  }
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

function item(row, cells, { suggested, mayKeep, group } = {}) {
  const { path } = data.images[row];
  const name = hasPictures ? note(path) : path;
  const actions = [
    suggested && button("accept", "Accept"),
    mayKeep && button("keep", "Keep"),
    button("choose", "Class…"),
    button("leave", "Leave out"),
    button("undo", "Undo"),
  ];
  const decision = element("div", { className: "decision" });
  const last = element("td", {}, element("div", { className: "actions" }, ...actions), decision);
  const made = element("tr", { className: "item", tabIndex: 0 }, element("td", {}, picture(row, path), name), ...cells, last);
  Object.assign(made, { row, suggested, group, decision, place: items.length });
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
    const tiles = rows.map((row, at) => item(row, [element("td", {}, element("strong", { textContent: images[at].label }), note(images[at].split))]));
    byId("duplicates").append(element("h3", { textContent: title }), table(["Label"], tiles, "tiles"));
  }
  byId("picks")?.append(table(["Suggested"], data.picks.map(([row, suggested]) => item(row, [classCell("Suggested", suggested)], { suggested })), typical.size ? "" : "tiles"));
  data.groups.forEach((group, at) => {
    const all = element("button", { textContent: "Label all…", onclick: () => labelGroup(group) });
    byId("groups").append(element("h3", {}, `Group ${at + 1}: ${group.length} images`, all), table([], group.map((row) => item(row, [], { group })), "tiles"));
  });
}

function show(one) {
  const label = choices.get(one.row)?.label;
  one.classList.toggle("labelled", Boolean(label));
  one.classList.toggle("left-out", label === "");
  const isKept = label === data.images[one.row].label;
  one.decision.textContent = label === undefined ? "" : label === "" ? "Left out" : `${isKept ? "Stays" : "Now"} ${label}`;
}

function showCount() {
  byId("count").textContent = `${choices.size} decided`;
  byId("save").disabled = !choices.size;
}

// Copies of one file are one image to the cache, so a label goes to all of them. Leaving out is for one copy.
function decide(rows, label) {
  const contents = new Set(label ? rows.map((row) => data.images[row].content).filter(Boolean) : []);
  const copies = [...choices].filter(([, choice]) => choice.label && contents.has(choice.content)).map(([row]) => row);
  for (const row of new Set([...rows, ...copies])) {
    const { path, content, label: own, was = own } = data.images[row] ?? choices.get(row);
    if (label === undefined) choices.delete(row);
    else choices.set(row, { path, label, was, content });
    itemsOfRow.get(row)?.forEach(show);
  }
  withStorage(() => localStorage.setItem(data.store, JSON.stringify([...choices])));
  showCount();
}

function ask(question, then) {
  const known = new Set([...data.classes, ...[...choices.values()].map((choice) => choice.label)].filter(Boolean));
  const spelt = (typed) => (known.has(typed) ? typed : [...known].find((name) => name.toLowerCase() === typed.toLowerCase()));
  const [chooser, input, hint] = ["chooser", "name", "hint"].map(byId);
  byId("classes").replaceChildren(...[...known].map((value) => element("option", { value })));
  byId("question").textContent = question;
  input.oninput = () => (hint.textContent = !input.value.trim() ? "Choose a class, or name a new one." : spelt(input.value.trim()) ? "A known class." : "This will be a new class.");
  input.value = chooser.returnValue = "";
  input.oninput();
  chooser.onclose = () => chooser.returnValue && then(spelt(input.value.trim()) ?? input.value.trim());
  chooser.showModal();
}

// What was decided for single images stays. If all are decided, the group's label is being changed.
function labelGroup(group) {
  const open = group.filter((row) => !choices.has(row));
  const rows = open.length ? open : group.filter((row) => choices.get(row).label);
  ask(`The class of ${rows.length} of this group's images`, (label) => decide(rows, label));
}

function move(from, by) {
  const next = items[from ? from.place + by : 0];
  next?.focus({ preventScroll: true });
  next?.scrollIntoView({ block: "nearest" });
}

function act(one, action, thenMove) {
  const { label, path } = data.images[one.row];
  const done = (decided) => {
    decide([one.row], decided);
    move(one, Number(thenMove && decided !== undefined));
  };
  if (action === "accept" && one.suggested) done(one.suggested);
  if (action === "keep" && label) done(label);
  if (action === "choose") ask(`The class of ${path}`, done);
  if (action === "leave") done("");
  if (action === "undo") done(undefined);
  if (action === "group" && one.group) labelGroup(one.group);
}

// An apostrophe keeps a spreadsheet from taking a name for a formula, and the byte-order mark tells it the encoding.
function save() {
  const cell = (text) => `"${text.replace(/^(?=\s*[=+\-@]|[\t\r])/, "'").replaceAll('"', '""')}"`;
  const rows = [...choices.values()].map(({ path, label, was, content }) => [path, label, label ? "" : "yes", was, content].map(cell).join(","));
  const file = new Blob(["\ufeffpath,label,leave_out,was,content\r\n", ...rows.map((row) => `${row}\r\n`)], { type: "text/csv" });
  element("a", { href: URL.createObjectURL(file), download: "corrections.csv" }).click();
}

const KEYS = { a: "accept", s: "keep", c: "choose", x: "leave", u: "undo", g: "group" };
document.addEventListener("focusin", ({ target }) => (current = target.closest(".item") ?? current));
document.addEventListener("click", ({ target }) => target.dataset.action && act(target.closest(".item"), target.dataset.action, false));
document.addEventListener("keydown", (event) => {
  const key = event.key.toLowerCase();
  if (byId("chooser").open || event.ctrlKey || event.metaKey || event.altKey) return;
  if (key === "j" || key === "k") move(current, key === "j" ? 1 : -1);
  else if (key in KEYS && current) act(current, KEYS[key], true);
  else return;
  event.preventDefault();
});
byId("save").onclick = save;
build();
showCount();
