"""From a run's detections to science: the catalog, composite spectra, velocity offsets and the audit."""
