// The controls that edit the label of the displayed card, and the history of edits.
"use strict";

function describeLabel({ grade, z, trueClass, comment }) {
  const parts = [
    grade ? `grade ${grade}` : "no grade",
    z && `z = ${formatNumber(z, 4)}`,
    trueClass,
    comment && `“${comment}”`,
  ];
  return parts.filter(Boolean).join(", ");
}

class LabelEditor {
  #undoStack = []; // of {card, label before the edit, whether it was typing in the comment}
  card;

  constructor(store, conflicts, onChange) {
    Object.assign(this, { store, conflicts, onChange });
    $("redshift").onchange = ({ target }) => this.#parseRedshift(target.value.trim());
    $("true-class").onchange = ({ target: { value } }) =>
      this.#edit({ trueClass: value, ...(value && { grade: "0" }) });
    $("comment").oninput = ({ target }) => this.#edit({ comment: target.value }, true);
    $("use-runner-up").onclick = () => this.setRedshift(this.card.Z_LYA_2);
    $("reset-redshift").onclick = () => this.setRedshift(null);
    $("use-imported").onclick = () => this.#edit(conflicts.get(this.card.TARGETID));
  }

  get label() {
    return this.store.getLabel(this.card.TARGETID);
  }

  /** The redshift at which to draw the card. */
  get redshift() {
    return this.label.corrected ? this.label.z : this.card.Z_LYA;
  }

  #edit(changes, isTyping = false) {
    const { card, label } = this;
    const last = this.#undoStack.at(-1);
    if (!(isTyping && last?.isTyping && last.card === card)) this.#undoStack.push({ card, label, isTyping });
    this.store.setLabel(card.TARGETID, { ...label, ...changes });
    this.onChange();
  }

  /** Set the grade to "0", "1" or "2", or clear it with "". */
  setGrade(grade) {
    this.#edit({ grade, z: this.redshift });
  }

  /** Correct the redshift of the Lya peak, or restore the detector's with null. */
  setRedshift(z) {
    this.#edit({ z: z === null ? this.card.Z_LYA : Number(z.toFixed(5)), corrected: z !== null });
  }

  #parseRedshift(text) {
    const z = text ? Number(text.replace(",", ".")) : null;
    if (z === null || isObservable(z)) return this.setRedshift(z);
    const [low, high] = Spectra.range.map((wave) => formatNumber(wave / LYA - 1, 2));
    showNotice(`The redshift is unchanged: “${text}” is not a number from ${low} to ${high}.`);
    this.show(this.card);
  }

  /** Revert the last edit. Returns its card, or undefined if there is none. */
  undo() {
    const { card, label } = this.#undoStack.pop() ?? {};
    if (card) this.store.setLabel(card.TARGETID, label);
    return card;
  }

  show(card) {
    this.card = card;
    if (!card) return;
    const { grade, z, corrected, trueClass, comment } = this.label;
    for (const button of $("grading").children) button.ariaPressed = String(button.dataset.grade === grade);
    Object.assign($("redshift"), { value: corrected ? z : "", placeholder: formatNumber(card.Z_LYA, 4) });
    $("true-class").value = trueClass;
    if ($("comment").value !== comment) $("comment").value = comment; // an assignment would move the cursor
    $("redshift").disabled = $("pick-peak").disabled = grade === "0";
    $("use-runner-up").disabled = grade === "0" || !card.Z_LYA_2;
    $("reset-redshift").disabled = !corrected;
    const isOtherLine = z && !corrected && !isSameLine(z, card.Z_LYA);
    const otherLine = `This target was graded at z = ${formatNumber(z, 4)}, in another spectrum or run.`;
    setMessage("other-line", isOtherLine ? `${otherLine} Grading it again records this card's redshift.` : "");
    const imported = this.conflicts.get(card.TARGETID);
    $("conflict").hidden = !imported || Boolean(mergeLabels(this.label, imported));
    $("imported-label").textContent = imported ? describeLabel(imported) : "";
  }
}
