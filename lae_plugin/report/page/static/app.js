// Connects the list, the card, the labels and the address.
"use strict";

const conflicts = new Map(); // TARGETID -> the label of the last import, where it contradicted the stored one
const store = new GradeStore(showLabels);
const filters = new FilterForm(store, conflicts, () => applyFilters());
const list = new ListView(store, showCard);
const editor = new LabelEditor(store, conflicts, showLabels);
const panels = new SpectrumPanels((z) => editor.setRedshift(z));
let puritySample = []; // the cards that pass the filters, whatever their grade
let brokenLink; // {targetid, message} while the address names no card of this report

/** Grading does not reapply the filters: a card just graded stays in the list, so that one can step back to it. */
function applyFilters(select = () => list.select(0)) {
  puritySample = filters.filterByProperties(CARDS);
  list.cards = filters.sort(filters.filterByGrade(puritySample));
  brokenLink = undefined;
  select();
}

/** Select `card`, adding it to the list if the filters exclude it. */
function revealCard(card) {
  const isExcluded = !list.cards.includes(card);
  if (isExcluded) list.cards = filters.sort([...list.cards, card]);
  list.select(list.cards.indexOf(card));
  if (isExcluded) showNotice("This card is shown although the filters exclude it.");
}

function showCard() {
  const card = list.current;
  if (card) brokenLink = undefined;
  showNotice("");
  $("card").hidden = !card;
  $("empty").hidden = Boolean(card);
  $("count").textContent = `${formatCount(list.cards.length)} of ${formatCount(CARDS.length)}`;
  if (card) {
    $("position").textContent = `${formatCount(list.position + 1)} / ${formatCount(list.cards.length)}`;
    showDetails(card);
  } else {
    showEmptyMessage();
  }
  showLabels();
  if (card) list.cards.slice(list.position + 1, list.position + 3).forEach(Spectra.prefetch);
  saveAddress();
}

function showEmptyMessage() {
  const search = filters.values.search.trim();
  const hiddenCount = search && !brokenLink && !list.cards.length ? filters.search(CARDS).length : 0;
  const getMessage = () => {
    if (brokenLink) return brokenLink.message;
    if (list.isAtEnd) return "End of the list. Press ← to go back, U to undo, or N for the next ungraded card.";
    if (!CARDS.length) return "This run has no detections.";
    if (hiddenCount)
      return `Cards that match “${search}” but are hidden by the other filters: ${formatCount(hiddenCount)}.`;
    return search ? `No card of this report matches “${search}”.` : "No card passes these filters.";
  };
  $("empty-message").textContent = getMessage();
  $("show-hidden").hidden = !hiddenCount;
}

/** Update everything that depends on the labels. */
function showLabels() {
  const [gradedCount, unexportedCount] = [store.gradedIds.size, store.unexportedIds.size];
  $("grade-count").textContent = `${formatCount(gradedCount)} of ${formatCount(CARDS_BY_TARGETID.size)} graded`;
  Object.assign($("progress"), { max: CARDS_BY_TARGETID.size || 1, value: gradedCount });
  setMessage("unexported", unexportedCount ? `${formatCount(unexportedCount)} not exported` : "");
  $("storage-warning").hidden = !(store.storageFailed && unexportedCount);
  $("purity").textContent = describePurity(puritySample, store, filters.values.sort === "shuffleKey");
  list.draw();
  editor.show(list.current);
  if (list.current) panels.show(list.current, editor.redshift);
}

function saveAddress() {
  const { TARGETID: targetid = brokenLink?.targetid, file } = list.current ?? {};
  Address.write({ tab: $("inspect").hidden ? "figures" : "inspect", targetid, file, filters: filters.values });
}

function openAddress() {
  const { tab, targetid, file, filters: values, isRowLink } = Address.read();
  document.activeElement.blur(); // a value being typed belongs to the previous card
  $("help").close();
  if (values) filters.values = values;
  showTab(tab);
  const card = CARDS_BY_TARGETID.get(targetid)?.find((other) => other.file === file) ?? findBestCard(targetid);
  applyFilters(() => {
    if (card) return revealCard(card);
    if (targetid) brokenLink = { targetid, message: `TARGETID ${targetid} is not in this report.` };
    if (isRowLink)
      brokenLink = { message: "This link names a row of an older report. Search for the TARGETID instead." };
    list.select(brokenLink ? -1 : 0);
  });
}

function showTab(selected) {
  for (const tab of ["inspect", "figures"]) {
    $(tab).hidden = tab !== selected;
    $(`show-${tab}`).ariaPressed = String(tab === selected);
  }
  if (selected === "figures") $("figures").focus(); // so that the keys scroll it
}

function switchTab(tab) {
  showTab(tab);
  saveAddress();
}

function resetView() {
  showNotice("");
  panels.togglePicking(false);
  panels.zoom();
}

/** After the last card no card is selected, so that a further key cannot overwrite its grade. */
function gradeCard(grade) {
  if (!list.current) return;
  editor.setGrade(grade);
  if (grade) list.select(list.position + 1);
}

/** The card can change during a click, which applies a typed filter, and between the clicks of a double click. */
function listenForGradeClicks(button) {
  let pressedCard;
  button.onpointerdown = () => (pressedCard = list.current);
  button.onclick = ({ detail: clickCount }) => {
    const isKeyboard = clickCount === 0;
    if (isKeyboard || (clickCount === 1 && pressedCard === list.current)) gradeCard(button.dataset.grade);
  };
}

function undoEdit() {
  const card = editor.undo();
  if (card) revealCard(card);
  showNotice(card ? `Undone: ${card.TARGETID} has ${describeLabel(editor.label)}.` : "There is nothing to undo.");
}

function runExport() {
  showNotice(exportGrades(store));
  showLabels();
}

async function runImport({ target }) {
  const [file] = target.files;
  try {
    showNotice(importGrades(await file.text(), store, conflicts));
  } catch (error) {
    showNotice(`Nothing was imported from ${file.name}: ${error.message}.`);
  }
  target.value = "";
  showLabels();
}

const BUTTON_ACTIONS = {
  "show-inspect": () => switchTab("inspect"),
  "show-figures": () => switchTab("figures"),
  "show-help": () => $("help").showModal(),
  "show-hidden": () => filters.clear({ search: filters.values.search, group: "all" }),
  "copy-link": async () => showNotice(await Address.copy()),
  "pick-peak": () => panels.togglePicking(),
  "zoom-out": () => panels.zoom(),
  smoothing: () => panels.cycleSmoothing(),
  import: () => $("import-file").click(),
  export: runExport,
};
for (const [id, action] of Object.entries(BUTTON_ACTIONS)) $(id).onclick = action;
for (const button of $("grading").children) listenForGradeClicks(button);
$("import-file").onchange = runImport;
$("help").onclick = ({ target }) => target === $("help") && $("help").close();
addEventListener("hashchange", openAddress);
addEventListener("beforeunload", (event) => store.storageFailed && store.unexportedIds.size && event.preventDefault());

const [next, previous] = [() => list.move(1), () => list.move(-1)];
const clickOnCard = (id) => () => list.current && $(id).click();
listenForKeys(
  { arrowright: next, arrowdown: next, j: next, arrowleft: previous, arrowup: previous, k: previous },
  {
    0: () => gradeCard("0"),
    1: () => gradeCard("1"),
    2: () => gradeCard("2"),
    x: () => gradeCard(""),
    u: undoEdit,
    n: () => list.selectNextUngraded(),
    p: clickOnCard("pick-peak"),
    z: () => $("redshift").focus(),
    c: () => $("comment").focus(),
    l: clickOnCard("copy-link"),
    s: clickOnCard("smoothing"),
    m: () => panels.toggleModels(),
    e: runExport,
    "/": () => filters.focusSearch(),
    "?": BUTTON_ACTIONS["show-help"],
    escape: resetView,
  },
);
openAddress();
