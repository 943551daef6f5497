// The list of the cards that pass the filters. Only the visible rows have elements, so any number scrolls smoothly.
"use strict";

class ListView {
  static ROW_HEIGHT = 26;
  cards = [];
  position = -1; // -1 if no card is selected, and cards.length after the last card was graded

  constructor(store, onSelect) {
    Object.assign(this, { store, onSelect });
    $("list").onscroll = () => this.draw();
    new ResizeObserver(() => this.draw()).observe($("list"));
  }

  get current() {
    return this.cards[this.position];
  }

  get isAtEnd() {
    return this.position > 0 && this.position === this.cards.length;
  }

  select(position) {
    this.position = position;
    const [list, height] = [$("list"), ListView.ROW_HEIGHT];
    const top = position * height;
    $("rows").style.height = `${this.cards.length * height}px`;
    list.scrollTop = Math.min(Math.max(list.scrollTop, top + 3 * height - list.clientHeight), top - 2 * height);
    this.onSelect();
  }

  move(offset) {
    if (this.cards.length) this.select(Math.max(0, Math.min(this.position + offset, this.cards.length - 1)));
  }

  selectNextUngraded() {
    const isUngraded = (card) => !this.store.getGrade(card.TARGETID);
    const later = this.cards.findIndex((card, index) => index > this.position && isUngraded(card));
    const position = later >= 0 ? later : this.cards.findIndex(isUngraded);
    if (position >= 0) this.select(position);
    else showNotice("Every card in the list has a grade.");
  }

  /** Rows are reused: replacing one between the press and the release of the mouse button would lose the click. */
  draw() {
    const rows = $("rows");
    const first = Math.min(Math.floor($("list").scrollTop / ListView.ROW_HEIGHT), this.cards.length);
    const visible = this.cards.slice(first, first + Math.ceil($("list").clientHeight / ListView.ROW_HEIGHT) + 1);
    rows.style.paddingTop = `${first * ListView.ROW_HEIGHT}px`;
    while (rows.children.length > visible.length) rows.lastChild.remove();
    while (rows.children.length < visible.length)
      rows.append($("row-template").content.firstElementChild.cloneNode(true));
    visible.forEach((card, index) => this.#fillRow(rows.children[index], card, first + index));
  }

  #fillRow(row, card, position) {
    const grade = this.store.getGrade(card.TARGETID);
    const texts = [card.TARGETID, formatNumber(card.Z_LYA, 3), formatNumber(card.SNR, 1), grade];
    texts.forEach((text, index) => (row.children[index].textContent = text));
    row.className = `row ${card.group}`;
    row.lastElementChild.dataset.grade = grade;
    row.ariaCurrent = String(position === this.position);
    row.onclick = () => this.select(position);
  }
}
