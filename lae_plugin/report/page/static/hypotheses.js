// The grid of companion lines: a column for each identification of the detected line.
"use strict";

/** One identification of the line at `lineWave`, which puts the source at the systemic redshift `z`. */
class Hypothesis {
  static MIN_REDSHIFT = -0.005; // no star approaches faster

  /** Lya lies at `lyaOffset` times its systemic wavelength; any other line is taken to be at the systemic redshift. */
  constructor(index, lineWave, lyaOffset) {
    Object.assign(this, RUN.hypotheses[index], { index });
    this.z = lineWave / computeMean(RUN.lines[this.line]) / (index ? 1 : lyaOffset) - 1;
    this.isPhysical = this.z >= Hypothesis.MIN_REDSHIFT;
  }

  getObservedWaves(name) {
    return RUN.lines[name].map((restWave) => restWave * (1 + this.z));
  }
}

class HypothesisGrid {
  static HALF_WIDTH_KMS = 1800; // of a panel
  static LINE_KMS = 200; // half width of the box in which a companion's S/N is summed
  static MIN_SNR = 3;

  /** `onSelect` takes the index of a hypothesis and the name of a companion. */
  constructor(onSelect) {
    this.columns = RUN.hypotheses.map(({ line, companions }, index) => {
      const canvases = companions.map((name) =>
        Object.assign(createElement("canvas", ""), {
          title: `${name}, if the line is ${line}`,
          onclick: () => onSelect(index, name),
        }),
      );
      const redshift = createElement("span", "");
      const heading = createElement("h3", "", createElement("b", "", `If ${line}`), redshift);
      const element = $("hypotheses").appendChild(createElement("div", "hypothesis", heading, ...canvases));
      return { element, redshift, canvases };
    });
  }

  draw(spectrum, hypotheses, selectedIndex) {
    const smoothed = smoothSpectrum(spectrum, 1);
    for (const hypothesis of hypotheses) {
      const { element, redshift, canvases } = this.columns[hypothesis.index];
      element.classList.toggle("selected", hypothesis.index === selectedIndex);
      element.classList.toggle("unphysical", !hypothesis.isPhysical);
      redshift.textContent = hypothesis.isPhysical ? `z ${formatNumber(hypothesis.z, 3)}` : "z < 0";
      hypothesis.companions.forEach((name, row) => {
        this.#drawPanel(canvases[row], spectrum, smoothed, name, hypothesis.getObservedWaves(name));
      });
    }
  }

  #drawPanel(canvas, spectrum, smoothed, name, waves) {
    const range = getWindow(computeMean(waves), HypothesisGrid.HALF_WIDTH_KMS);
    const plot = new Plot(canvas, range);
    const snr = computeLineSnr(spectrum, range, waves, HypothesisGrid.LINE_KMS);
    const isDetected = canvas.classList.toggle("detected", snr >= HypothesisGrid.MIN_SNR);
    if (Spectra.overlaps(range)) {
      plot.drawSpectrum(smoothed);
      for (const wave of waves) plot.drawMarker(wave, "lae-model");
    } else {
      plot.drawText("out of range", plot.right / 2, plot.bottom / 2 + 10);
    }
    plot.drawText(name, 4, 12, "left");
    if (isDetected) plot.drawText(`${formatNumber(snr, 1)}σ`, plot.right - 4, plot.bottom - 4, "right", "text");
  }
}
