// The table of run.js as one object, a card, for each spectrum. A target can have several.
"use strict";

/** A pseudorandom number that depends only on `text`, so that the shuffled order survives a rerun. */
function hashText(text) {
  let hash = 0;
  for (let i = 0; i < text.length; i++) {
    hash = Math.imul(hash ^ text.charCodeAt(i), 0x9e3779b1);
    hash ^= hash >>> 15;
  }
  return hash;
}

/** A row of RUN.columns. It reads each column through a getter: copying the values would delay the first card. */
class Card {
  static {
    for (const [name, values] of Object.entries(RUN.columns)) {
      Object.defineProperty(this.prototype, name, {
        get() {
          return values[this.index];
        },
      });
    }
  }

  constructor(index) {
    this.index = index;
    this.file = RUN.files[this.SIDECAR];
    this.group = this.CLASS === "LAE" || this.CLASS === "AGN" ? this.CLASS : "near-miss";
    this.shuffleKey = hashText(this.TARGETID);
    this.idKey = BigInt(this.TARGETID); // a Number has only 15 digits
  }

  get flags() {
    return this.FLAGS ? Object.keys(RUN.flags).filter((name) => this.FLAGS & RUN.flags[name].value) : [];
  }
}

const CARDS = RUN.columns.TARGETID.map((_, index) => new Card(index));
const CARDS_BY_TARGETID = Map.groupBy(CARDS, (card) => card.TARGETID);

/** The card of a target with the highest P_LAE, or undefined. */
const findBestCard = (targetid) => CARDS_BY_TARGETID.get(targetid)?.reduce((a, b) => (b.P_LAE > a.P_LAE ? b : a));

const LYA = RUN.lines[RUN.hypotheses[0].line][0];
const isSameLine = (z, otherZ) => Math.abs((1 + z) / (1 + otherZ) - 1) * RUN.c <= RUN.sameLineKms;
