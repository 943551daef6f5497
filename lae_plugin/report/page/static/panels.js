// The plots of a card, and the mouse actions on them: zooming, and picking the Lya peak.
"use strict";

class SpectrumPanels {
  static SMOOTHING_SIGMAS = [3, 6, 12, 0]; // pixels of the spectrum
  static LYA_HALF_WIDTH_KMS = 2200;
  static CLICK_RADIUS = 5; // CSS pixels
  static MIN_ZOOM_WIDTH = 8; // Angstrom

  #smoothingIndex = 0;
  #showModels = true;
  #isPicking = false;
  #plots = {}; // the last Plot of each large canvas

  /** `onPick` takes the redshift of a clicked peak. */
  constructor(onPick) {
    this.onPick = onPick;
    this.grid = new HypothesisGrid((index, name) => this.#zoomToCompanion(index, name));
    this.#listenForZoom($("spectrum"));
    $("lya").onclick = (event) => this.#pickPeak(this.#plots.lya, event.offsetX);
    new ResizeObserver(() => this.draw()).observe($("plots"));
    matchMedia("(prefers-color-scheme: dark)").onchange = () => this.draw();
  }

  /** Show `card` with its Lya peak at the redshift `z`. */
  async show(card, z) {
    if (card === this.card && z === this.z) return;
    const isSameCard = card === this.card;
    const [lineWave, lyaOffset] = [LYA * (1 + z), (1 + card.Z_LYA) / (1 + card.Z_SYS)];
    const hypotheses = RUN.hypotheses.map((_, index) => new Hypothesis(index, lineWave, lyaOffset));
    Object.assign(this, { card, z, lineWave, hypotheses, hypothesis: hypotheses[0] });
    if (isSameCard) return this.draw();
    Object.assign(this, { spectrum: undefined, range: Spectra.range });
    this.togglePicking(false);
    $("card").ariaBusy = "true";
    const { spectrum, note, message } = await Spectra.load(card).catch((error) => error);
    if (this.card !== card) return;
    this.spectrum = spectrum;
    setMessage("error-message", spectrum ? "" : `The spectrum cannot be shown: ${message}`);
    $("plots").hidden = !spectrum;
    $("redrock-key").textContent = $("redrock-key").title = note ? `No Redrock model: ${note}` : "Redrock's model";
    $("redrock-key").classList.toggle("absent", Boolean(note));
    this.draw();
    $("card").ariaBusy = "false";
  }

  cycleSmoothing() {
    this.#smoothingIndex = (this.#smoothingIndex + 1) % SpectrumPanels.SMOOTHING_SIGMAS.length;
    this.draw();
  }

  toggleModels() {
    this.#showModels = !this.#showModels;
    this.draw();
  }

  /** While picking, a click on a large plot corrects the redshift. Otherwise no click changes a label. */
  togglePicking(isPicking = !this.#isPicking) {
    this.#isPicking = $("plots").classList.toggle("picking", isPicking);
    $("pick-peak").ariaPressed = String(isPicking);
  }

  zoom(range = Spectra.range) {
    this.range = range;
    this.draw();
  }

  #zoomToCompanion(index, name) {
    this.hypothesis = this.hypotheses[index];
    const range = getWindow(computeMean(this.hypothesis.getObservedWaves(name)), 4 * HypothesisGrid.HALF_WIDTH_KMS);
    this.zoom(Spectra.overlaps(range) ? range : Spectra.range);
  }

  #pickPeak(plot, x) {
    if (!this.#isPicking || !this.spectrum) return;
    const radius = SpectrumPanels.CLICK_RADIUS;
    const wave = findPeak(this.spectrum, plot.toWave(x - radius), plot.toWave(x + radius));
    if (!wave) return showNotice("The spectrum has no data at that wavelength.");
    this.togglePicking(false);
    this.onPick(wave / LYA - 1);
  }

  #listenForZoom(canvas) {
    let startX;
    const getSelection = (x) =>
      [Math.min(startX, x), Math.max(startX, x)].map((edge) => this.#plots.overview.toWave(edge));
    canvas.onpointerdown = (event) => {
      if (!this.spectrum || event.button) return;
      startX = event.offsetX;
      canvas.setPointerCapture(event.pointerId);
    };
    canvas.onpointermove = ({ offsetX }) => {
      if (!this.spectrum) return;
      const wave = this.#plots.overview.toWave(offsetX);
      $("cursor").value = `${formatNumber(wave, 1)} Å, rest ${formatNumber(wave / (1 + this.hypothesis.z), 1)} Å`;
      if (startX === undefined) return;
      this.#drawOverview();
      for (const edge of getSelection(offsetX)) this.#plots.overview.drawMarker(edge, "lae-model");
    };
    canvas.onpointerup = ({ offsetX }) => {
      if (startX === undefined) return;
      const [low, high] = getSelection(offsetX);
      const isClick = Math.abs(offsetX - startX) < SpectrumPanels.CLICK_RADIUS;
      startX = undefined;
      if (isClick) this.#pickPeak(this.#plots.overview, offsetX);
      this.zoom(isClick || high - low < SpectrumPanels.MIN_ZOOM_WIDTH ? this.range : [low, high]);
    };
    canvas.onpointerleave = () => ($("cursor").value = "");
    canvas.ondblclick = () => this.zoom();
  }

  draw() {
    if (!this.spectrum || !$("plots").clientWidth) return;
    this.#drawOverview();
    this.#drawLya();
    this.grid.draw(this.spectrum, this.hypotheses, this.hypothesis.index);
  }

  #drawOverview() {
    const [[low, high], isZoomed] = [this.range, this.range !== Spectra.range];
    // Zooming in smooths less, so that the noise on the screen stays similar.
    const zoomFactor = (Spectra.range[1] - Spectra.range[0]) / (high - low);
    const sigma = SpectrumPanels.SMOOTHING_SIGMAS[this.#smoothingIndex] / Math.sqrt(zoomFactor);
    $("smoothing-label").textContent = sigma
      ? `Smoothed, σ = ${formatNumber(sigma * RUN.grid.step, 1)} Å`
      : "Not smoothed";
    $("zoom-out").hidden = !isZoomed;
    $("zoom-hint").hidden = isZoomed;
    $("prior-key").hidden = !this.card.PRIOR_FUNCTION;
    const plot = new Plot($("spectrum"), this.range, { left: 34, right: 6, top: 18, bottom: 18 });
    if (this.card.PRIOR_FUNCTION) {
      const edges = [this.card.PRIOR_LOW, this.card.PRIOR_HIGH].map((z) =>
        Math.min(Math.max(LYA * (1 + z), low), high),
      );
      if (edges[0] < edges[1]) plot.drawBand(...edges, "prior");
    }
    this.#labelLines(plot);
    plot.drawSpectrum(smoothSpectrum(this.spectrum, sigma), { models: this.#showModels, crop: !isZoomed });
    plot.drawAxes(computeTicks(low, high, 7).map((wave) => [wave, `${wave} Å`]));
    this.#plots.overview = plot;
  }

  #labelLines(plot) {
    const { line, companions } = this.hypothesis;
    const markers = [line, ...companions].map((name) => [name, computeMean(this.hypothesis.getObservedWaves(name))]);
    if (this.card.Z_LYA_2) markers.push(["runner-up", LYA * (1 + this.card.Z_LYA_2)]);
    const labelPositions = [];
    for (const [name, wave] of markers.filter(([, wave]) => wave > plot.low && wave < plot.high)) {
      const x = plot.toX(wave);
      plot.drawMarker(wave);
      if (labelPositions.some((other) => Math.abs(other - x) < 15 + 3 * name.length)) continue;
      plot.drawText(name, x, plot.top - 4);
      labelPositions.push(x);
    }
  }

  #drawLya() {
    const range = getWindow(this.lineWave, SpectrumPanels.LYA_HALF_WIDTH_KMS);
    const plot = new Plot($("lya"), range, { left: 28, right: 6, top: 20, bottom: 18 });
    // The commonest contaminant: two equal peaks at these marks are the [O II] doublet.
    const doublet = RUN.lines["[O II]"].map((restWave, _, both) => (restWave / computeMean(both)) * this.lineWave);
    plot.drawText("[O II] spacing", plot.toX(this.lineWave), plot.top - 9);
    for (const wave of doublet) plot.context.fillRect(plot.toX(wave), plot.top - 6, 1, 6);
    plot.drawSpectrum(this.spectrum, { models: this.#showModels, steps: true });
    plot.drawAxes([-2000, -1000, 0, 1000, 2000].map((kms) => [this.lineWave * (1 + kms / RUN.c), kms]));
    this.#plots.lya = plot;
  }
}
