// Loads spectra on demand. A page opened from disk may not fetch files, so each chunk is a script that
// calls Spectra.receiveChunk. encoding.py describes the format.
"use strict";

const Spectra = (() => {
  const CACHE_SIZE = 24;
  const directory = new URL("spectra/", document.currentScript.src);
  const chunks = new Map(); // number -> promise of its encoded spectra, the least recently used first
  const received = new Map();

  const { first, step, pixels } = RUN.grid;
  const wave = Float64Array.from({ length: pixels }, (_, i) => first + i * step);

  function requestChunk(number) {
    return new Promise((resolve, reject) => {
      const script = Object.assign(document.createElement("script"), {
        src: `${directory}${number}.js?${RUN.version}`,
      });
      script.onload = script.onerror = () => {
        script.remove();
        const { version, spectra } = received.get(number) ?? {};
        received.delete(number);
        if (version === RUN.version) resolve(spectra);
        else if (version) reject(new Error("the report was written again after this page was opened. Reload it."));
        else reject(new Error(`${decodeURI(directory)}${number}.js is missing or corrupt. Copy the whole directory.`));
      };
      document.head.append(script);
    });
  }

  function getChunk(card) {
    const number = Math.floor(card.index / RUN.chunkSize);
    const chunk = chunks.get(number) ?? requestChunk(number);
    chunks.delete(number);
    chunks.set(number, chunk);
    if (chunks.size > CACHE_SIZE) chunks.delete(chunks.keys().next().value);
    return chunk;
  }

  async function decodeSpectrum({ units, data }) {
    const deflated = Uint8Array.from(atob(data), (character) => character.charCodeAt(0));
    const stream = new Blob([deflated]).stream().pipeThrough(new DecompressionStream("deflate"));
    const bytes = new Uint8Array(await new Response(stream).arrayBuffer());
    const curves = { wave };
    Object.entries(units).forEach(([name, unit], plane) => {
      const lowOffset = 2 * plane * pixels;
      let level = 0;
      curves[name] = Float32Array.from({ length: pixels }, (_, i) => {
        level = ((level + bytes[lowOffset + i] + 256 * bytes[lowOffset + pixels + i] - 128) << 16) >> 16;
        return level * unit;
      });
    });
    return curves;
  }

  return {
    range: [first, wave.at(-1)],
    overlaps: ([low, high]) => high > first && low < wave.at(-1),
    receiveChunk: (number, version, spectra) => received.set(number, { version, spectra }),
    prefetch: (card) => getChunk(card).catch(() => {}), // a failure is reported when the card is shown

    /** A card's {wave, flux, noise, lae_model, redrock_model?}, with noise 0 on bad pixels, and why `redrock` is absent. */
    async load(card) {
      const encoded = (await getChunk(card))[card.index % RUN.chunkSize];
      return { spectrum: await decodeSpectrum(encoded), note: encoded.note };
    },
  };
})();

/** Whether Lya at redshift `z` lies within the spectra. */
const isObservable = (z) => LYA * (1 + z) >= Spectra.range[0] && LYA * (1 + z) <= Spectra.range[1];
