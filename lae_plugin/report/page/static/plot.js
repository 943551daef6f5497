// Draws a wavelength range of a spectrum on a canvas.
"use strict";

/** Round numbers between two limits, about `count` of them. */
function computeTicks(low, high, count) {
  const rawStep = (high - low) / count;
  const decade = 10 ** Math.floor(Math.log10(rawStep));
  const step = decade * [1, 2, 5, 10].find((factor) => factor * decade >= 0.8 * rawStep);
  const first = Math.ceil(low / step);
  return Array.from({ length: Math.floor(high / step) - first + 1 }, (_, i) => +((first + i) * step).toPrecision(8));
}

class Plot {
  static colors = getComputedStyle(document.documentElement);

  /** Clears the canvas. The margins are in CSS pixels. */
  constructor(canvas, [low, high], { left = 0, right = 0, top = 0, bottom = 0 } = {}) {
    const { clientWidth: width, clientHeight: height } = canvas;
    canvas.width = width * devicePixelRatio;
    canvas.height = height * devicePixelRatio;
    this.context = canvas.getContext("2d");
    this.context.scale(devicePixelRatio, devicePixelRatio);
    this.context.font = `11px ${getComputedStyle(canvas).fontFamily}`;
    this.context.lineJoin = "round";
    Object.assign(this, { low, high, left, top, right: width - right, bottom: height - bottom });
  }

  toX(wave) {
    return this.left + ((wave - this.low) / (this.high - this.low)) * (this.right - this.left);
  }

  toWave(x) {
    return this.low + ((x - this.left) / (this.right - this.left)) * (this.high - this.low);
  }

  toY(flux) {
    return this.bottom - ((flux - this.minFlux) / (this.maxFlux - this.minFlux)) * (this.bottom - this.top);
  }

  setColor(name) {
    this.context.fillStyle = this.context.strokeStyle = Plot.colors.getPropertyValue(`--${name.replace("_", "-")}`);
  }

  drawText(text, x, y, align = "center", color = "muted") {
    Object.assign(this.context, { textAlign: align, lineWidth: 4 });
    this.setColor("panel"); // a halo, so that the text is legible over a curve
    this.context.strokeText(text, x, y);
    this.setColor(color);
    this.context.fillText(text, x, y);
  }

  drawBand(low, high, color) {
    this.setColor(color);
    this.context.fillRect(this.toX(low), this.top, Math.max(this.toX(high) - this.toX(low), 1), this.bottom - this.top);
  }

  /** A dashed vertical line. */
  drawMarker(wave, color = "muted") {
    this.setColor(color);
    for (let y = this.top; y < this.bottom; y += 6) this.context.fillRect(Math.round(this.toX(wave)), y, 1, 2);
  }

  /** Set the flux axis to hold every pixel that is significant, but not the spikes of sky lines. */
  #fitFluxAxis(spectrum, crop) {
    const [flux, noise] = [spectrum.flux, spectrum.noise].map((curve) => curve.filter((_, i) => spectrum.noise[i]));
    const [level, scatter] = flux.length ? [computeMedian(flux), computeMedian(noise)] : [0, 1];
    const peak = flux.reduce((top, value, i) => (value - level > 3 * noise[i] ? Math.max(top, value) : top), level);
    this.maxFlux = Math.max(level + 5.5 * scatter, level + 1.15 * (peak - level));
    // A bright line would flatten the rest of the spectrum.
    if (crop && flux.length) this.maxFlux = Math.min(this.maxFlux, 1.2 * computeQuantile(flux, 0.98) + 30 * scatter);
    this.minFlux = Math.min(Math.min(level, 0) - 3.5 * scatter, -0.06 * this.maxFlux);
  }

  /** The noise as a band about zero, bad pixels as stripes, the flux and, if requested, the models. */
  drawSpectrum(fullSpectrum, { models = false, steps = false, crop = false } = {}) {
    const spectrum = sliceSpectrum(fullSpectrum, this.low, this.high);
    this.#fitFluxAxis(spectrum, crop);
    this.context.save();
    this.context.rect(this.left, this.top, this.right - this.left, this.bottom - this.top);
    this.context.clip();
    this.#drawNoise(spectrum);
    this.#drawCurve(spectrum, "flux", steps ? 1.2 : 0.8, steps);
    for (const name of models ? ["redrock_model", "lae_model"] : []) {
      if (spectrum[name]) this.#drawCurve(spectrum, name, steps ? 1.8 : 1.2);
    }
    this.context.restore();
  }

  #drawNoise({ wave, noise }) {
    const halfPixel = RUN.grid.step / 2;
    this.context.beginPath();
    wave.forEach((value, i) => this.context.lineTo(this.toX(value), this.toY(noise[i])));
    for (let i = wave.length - 1; i >= 0; i--) this.context.lineTo(this.toX(wave[i]), this.toY(-noise[i]));
    this.setColor("noise");
    this.context.fill();
    for (let first = noise.indexOf(0), last; first >= 0; first = noise.indexOf(0, last + 1)) {
      for (last = first; noise[last + 1] === 0;) last++;
      this.drawBand(wave[first] - halfPixel, wave[last] + halfPixel, "masked");
    }
  }

  #drawCurve(spectrum, name, width, steps = false) {
    const halfPixel = steps ? RUN.grid.step / 2 : 0;
    this.context.beginPath();
    spectrum.wave.forEach((wave, i) => {
      if (!spectrum.noise[i]) return;
      const y = this.toY(spectrum[name][i]);
      this.context[spectrum.noise[i - 1] ? "lineTo" : "moveTo"](this.toX(wave - halfPixel), y);
      if (steps) this.context.lineTo(this.toX(wave + halfPixel), y);
    });
    this.setColor(name);
    this.context.lineWidth = width;
    this.context.stroke();
  }

  /** Label both axes. `labels` are pairs of a wavelength and what to write under it. */
  drawAxes(labels) {
    for (const [wave, label] of labels) {
      this.drawText(label, this.toX(wave), this.bottom + 15);
      this.context.fillRect(Math.round(this.toX(wave)), this.bottom, 1, 4);
    }
    for (const flux of computeTicks(this.minFlux, this.maxFlux, 5))
      this.drawText(flux, this.left - 6, this.toY(flux) + 4, "right");
    this.setColor("rule");
    this.context.fillRect(this.left, this.bottom, this.right - this.left, 1);
  }
}
