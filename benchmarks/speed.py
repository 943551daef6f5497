"""Run the speed and memory benchmarks of docs/benchmarks.md: all parts, or those named as arguments."""

import importlib
import sys

import harness

PARTS = {
    "production": "The main job",
    "filesystem": "The file system",
    "zcat": "Redshift catalogs",
    "science": "Catalog and composites",
    "audit": "Audit",
    "report": "Report",
    "training": "Training tools",
    "fine_tuning": "Fine-tuning",
    "forest": "Forest",
}

if __name__ == "__main__":
    for name in sys.argv[1:] or PARTS:
        print(f"\n### {PARTS[name]}\n", flush=True)
        harness.main(importlib.import_module(name).measure)
