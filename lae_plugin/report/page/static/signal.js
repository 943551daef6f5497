// Arithmetic on a spectrum: {wave, flux, noise, and its models}, with noise 0 in bad pixels.
"use strict";

const computeMean = (values) => values.reduce((sum, value) => sum + value) / values.length;
const computeQuantile = (values, fraction) => Float32Array.from(values).sort()[Math.floor(fraction * values.length)];
const computeMedian = (values) => computeQuantile(values, 0.5);

/** A spectrum's pixels between two wavelengths. */
function sliceSpectrum(spectrum, low, high) {
  const [from, to] = [low, high].map((wave) => Math.max(0, Math.round((wave - RUN.grid.first) / RUN.grid.step)));
  return Object.fromEntries(Object.entries(spectrum).map(([name, curve]) => [name, curve.subarray(from, to + 1)]));
}

/** Convolve with a Gaussian of `sigma` pixels, weighted by inverse variance. The models are smoothed alike. */
function smoothSpectrum(spectrum, sigma) {
  if (!sigma) return spectrum;
  const halfWidth = Math.ceil(3 * sigma);
  const kernel = Float32Array.from({ length: 2 * halfWidth + 1 }, (_, k) =>
    Math.exp(-0.5 * ((k - halfWidth) / sigma) ** 2),
  );
  const convolve = (values, weights) =>
    values.map((_, i) => {
      let sum = 0;
      const last = Math.min(i + halfWidth, values.length - 1);
      for (let j = Math.max(i - halfWidth, 0); j <= last; j++) sum += weights[j - i + halfWidth] * values[j];
      return sum;
    });
  const { wave, noise, ...curves } = spectrum;
  const ivar = noise.map((value) => (value ? value ** -2 : 0));
  const total = convolve(ivar, kernel);
  const variance = convolve(
    ivar,
    kernel.map((weight) => weight ** 2),
  );
  const result = { wave, noise: variance.map((value, i) => (noise[i] ? Math.sqrt(value) / total[i] : 0)) };
  for (const [name, curve] of Object.entries(curves)) {
    result[name] = convolve(
      curve.map((value, i) => value * ivar[i]),
      kernel,
    ).map((sum, i) => sum / total[i]);
  }
  return result;
}

/** The wavelength range within `kms` of `wave`. */
const getWindow = (wave, kms) => [wave * (1 - kms / RUN.c), wave * (1 + kms / RUN.c)];

/** The S/N of the flux above the median of `range`, within `kms` of any of `waves`; undefined without data there. */
function computeLineSnr(spectrum, range, waves, kms) {
  const { wave, flux, noise } = sliceSpectrum(spectrum, ...range);
  const pixels = [...wave.keys()].filter((i) => noise[i]);
  const isInLine = (i) => waves.some((line) => Math.abs(wave[i] / line - 1) * RUN.c < kms);
  const [line, sidebands] = [pixels.filter(isInLine), pixels.filter((i) => !isInLine(i))];
  if (!line.length || !sidebands.length) return undefined;
  const level = computeMedian(sidebands.map((i) => flux[i]));
  const excess = computeMean(line.map((i) => (flux[i] - level) / noise[i] ** 2));
  const ivar = computeMean(line.map((i) => noise[i] ** -2));
  const levelVariance = Math.PI / 2 / sidebands.length / computeMean(sidebands.map((i) => noise[i] ** -2));
  // Where the pixels scatter by more than their stated noise, that scatter is the noise.
  const scatter = computeQuantile(
    sidebands.map((i) => Math.abs(flux[i] - level) / noise[i]),
    0.683,
  );
  return excess / ivar / Math.sqrt(1 / ivar / line.length + levelVariance) / Math.max(scatter, 1);
}

/** The wavelength of the most significant peak between `low` and `high`; undefined without data there. */
function findPeak(spectrum, low, high) {
  const { wave, flux, noise } = sliceSpectrum(smoothSpectrum(spectrum, 1.5), low, high);
  const pixels = [...wave.keys()].filter((i) => noise[i]);
  if (!pixels.length) return undefined;
  const level = Math.min(computeMedian(pixels.map((i) => flux[i])), computeMedian(spectrum.flux));
  const getSnr = (i) => (flux[i] - level) / noise[i];
  let peak = pixels.reduce((best, i) => (getSnr(i) > getSnr(best) ? i : best));
  for (const step of [-1, 1]) while (noise[peak + step] && flux[peak + step] > flux[peak]) peak += step;
  // The vertex of the parabola through the three highest pixels.
  const [left, center, right] = [flux[peak - 1], flux[peak], flux[peak + 1]];
  const offset = noise[peak - 1] && noise[peak + 1] ? (left - right) / (2 * (left - 2 * center + right)) : 0;
  return wave[peak] + (offset || 0) * RUN.grid.step;
}
