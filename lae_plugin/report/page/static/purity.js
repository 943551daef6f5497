// The purity that the grades imply.
"use strict";

/** Wilson's 95% interval of the proportion `count` / `total`. */
function computeWilsonInterval(count, total) {
  const z = 1.959964;
  const halfWidth = z * Math.sqrt((count * (total - count)) / total + z ** 2 / 4);
  return [-halfWidth, halfWidth].map((offset) => (count + z ** 2 / 2 + offset) / (total + z ** 2));
}

/**
 * Describe the purity of the cards of class LAE among `cards`, or the LAE fraction of all if none has that class.
 * A card is correct if its target has grade 1 or 2 at the card's redshift. Each target counts once.
 */
function describePurity(cards, store, isShuffled) {
  const laes = cards.filter((card) => card.group === "LAE");
  const name = laes.length || !cards.length ? "Purity of the LAEs" : "LAE fraction";
  const sample = laes.length ? laes : cards;
  const gradedCards = sample.filter((card) => store.gradedIds.has(card.TARGETID));
  const graded = [...new Map(gradedCards.map((card) => [card.TARGETID, card])).values()];
  if (!graded.length) return `${name}: no grades yet.`;
  const count = graded.filter((card) => {
    const { grade, z } = store.getLabel(card.TARGETID);
    return grade !== "0" && isSameLine(z, card.Z_LYA);
  }).length;
  const [low, high] = computeWilsonInterval(count, graded.length).map((bound) => formatNumber(100 * bound, 1));
  const value = `${formatNumber((100 * count) / graded.length, 1)}% (95% interval ${low}–${high}%)`;
  const warning = isShuffled || gradedCards.length === sample.length ? "" : " Biased unless graded in shuffled order.";
  return `${name}: ${value}, ${formatCount(count)} of ${formatCount(graded.length)} graded.${warning}`;
}
