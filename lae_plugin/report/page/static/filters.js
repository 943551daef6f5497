// The form that filters and sorts the cards.
"use strict";

class FilterForm {
  static RANGE_COLUMNS = ["Z_LYA", "SNR", "P_LAE"];
  static GROUPS = {
    "": (card) => card.group !== "near-miss",
    LAE: (card) => card.group === "LAE",
    AGN: (card) => card.group === "AGN",
    kept: (card) => card.group !== "near-miss" && card.flags.some((name) => name.startsWith("KEPT_")),
    "near-miss": (card) => card.group === "near-miss",
    all: () => true,
  };

  #form = $("filters");

  /** A typed value applies on Enter, which also returns the keys to the card, or when its field loses the focus. */
  constructor(store, conflicts, onChange) {
    Object.assign(this, { store, conflicts, onChange });
    this.#form.onchange = onChange;
    this.#form.onsubmit = (event) => event.preventDefault();
    $("clear-filters").onclick = () => this.clear();
  }

  get values() {
    return Object.fromEntries(new FormData(this.#form));
  }

  set values(values) {
    for (const field of this.#form.elements) if (field.name in values) field.value = values[field.name];
  }

  /** Reset every filter but the order, then apply `values`. */
  clear(values = {}) {
    const { sort, direction } = this.values;
    this.#form.reset();
    this.values = { sort, direction, ...values };
    this.onChange();
  }

  focusSearch() {
    this.#form.search.focus();
    this.#form.search.select();
  }

  /** The cards that match the search field, which also takes a link to a card. */
  search(cards) {
    const query = this.values.search
      .replace(/.*#targetid=/, "")
      .trim()
      .toLowerCase();
    const matches = (card) =>
      [card.TARGETID, card.file, ...card.flags].some((text) => text.toLowerCase().includes(query));
    return query ? cards.filter(matches) : cards;
  }

  /** The cards that pass every filter but the one on the grade. */
  filterByProperties(cards) {
    const values = this.values;
    let result = this.search(cards).filter(FilterForm.GROUPS[values.group]);
    for (const name of FilterForm.RANGE_COLUMNS) {
      const [low, high] = [values[`${name}_min`], values[`${name}_max`]];
      if (low) result = result.filter((card) => card[name] !== null && card[name] >= Number(low));
      if (high) result = result.filter((card) => card[name] !== null && card[name] <= Number(high));
    }
    return result;
  }

  filterByGrade(cards) {
    const { grade } = this.values;
    if (grade === "conflict") return cards.filter((card) => this.conflicts.has(card.TARGETID));
    return cards.filter((card) => !grade || (this.store.getGrade(card.TARGETID) || "none") === grade);
  }

  /** Sort in place, with missing values last. */
  sort(cards) {
    const { sort, direction } = this.values;
    const sign = Number(direction);
    return cards.sort(({ [sort]: a }, { [sort]: b }) => (a === null) - (b === null) || sign * ((a > b) - (a < b)));
  }
}
