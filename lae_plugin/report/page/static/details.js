// The text of a card: its class, flags and measurements.
"use strict";

function describePrior(card) {
  const range = `z = ${formatNumber(card.PRIOR_LOW, 2)}–${formatNumber(card.PRIOR_HIGH, 2)}`;
  const shape = card.PRIOR_FUNCTION || "no redshift prior";
  return `${Number((100 * card.RATE).toPrecision(2))}% LAEs, ${range} (${shape})`;
}

function describeRedrockFit(card) {
  const line = card.RR_LINE ? `, line as ${card.RR_LINE}` : "";
  return card.RR_SPECTYPE ? `${card.RR_SPECTYPE}, z = ${formatNumber(card.RR_Z, 4)}${line}` : "–";
}

/** Two rows of [name, value, tooltip]. */
function listMeasurements(card) {
  const withError = (name, digits) =>
    `${formatNumber(card[name], digits)} ± ${formatNumber(card[`${name}_ERR`], digits)}`;
  const withProbability = (text, probability) => (text ? `${text}, P = ${formatNumber(probability, 2)}` : "–");
  const runnerUp = card.Z_LYA_2 && formatNumber(card.Z_LYA_2, 4);
  return [
    [
      ["z of Lyα peak", withError("Z_LYA", 4), "Z_LYA: the red peak, which the grades record"],
      ["z systemic", formatNumber(card.Z_SYS, 4), "Z_SYS: the peak shifted by the run's velocity offset"],
      ["P(LAE)", formatNumber(card.P_LAE, 3), "P_LAE: the probability of an LAE at this redshift, given the prior"],
      ["S/N", formatNumber(card.SNR, 1), "SNR: the line flux over the noise within ±3000 km/s"],
      ["Flux, 10⁻¹⁷ erg/s/cm²", withError("FLUX", 1), "Not corrected for Galactic dust"],
      ["FWHM, km/s", formatNumber(card.FWHM, 0), "The observed width of the red peak"],
      ["C IV/Lyα", formatNumber(card.CIV_RATIO, 2), "The flux ratio that separates AGN from LAEs"],
      ["Likeliest class", withProbability(RUN.sourceClasses[card.SOURCE_CLASS], card.P_SOURCE_CLASS), "SOURCE_CLASS"],
    ],
    [
      ["Prior", describePrior(card), "The expected fraction of LAEs, and the redshifts at which one is expected"],
      ["Runner-up z of Lyα", withProbability(runnerUp, card.P_LAE_2), "Z_LYA_2: the second likeliest peak"],
      ["Redrock's fit", describeRedrockFit(card), "Redrock's own fit, before any replacement"],
      [
        "Redrock's Δχ²",
        formatNumber(card.RR_DELTACHI2, 1),
        "Between Redrock's two best fits; unrelated to the LAE model",
      ],
    ],
  ];
}

function showDetails(card) {
  const createItem = ([name, value, title]) =>
    Object.assign(createElement("div", "", createElement("dt", "", name), createElement("dd", "", value)), { title });
  const createFlag = (name) =>
    createElement("span", "", createElement("b", "badge", name), RUN.flags[name].description);
  $("measurements").replaceChildren(
    ...listMeasurements(card).map((row) => createElement("dl", "", ...row.map(createItem))),
  );
  $("targetid").textContent = card.TARGETID;
  $("class").textContent = card.group === "near-miss" ? `Near miss: ${card.CLASS}` : card.CLASS;
  $("class").className = `badge ${card.group}`;
  $("flags").replaceChildren(...card.flags.map(createFlag));
  $("source").textContent = card.file;
  $("coordinates").textContent = `RA ${formatNumber(card.TARGET_RA, 5)}, Dec ${formatNumber(card.TARGET_DEC, 5)}`;
  const cardCount = CARDS_BY_TARGETID.get(card.TARGETID).length;
  setMessage("repeats", cardCount > 1 ? `${cardCount} cards share this target's grade` : "");
}
