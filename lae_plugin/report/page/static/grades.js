// The labels that the grader gives, kept in localStorage. A label belongs to a TARGETID, whatever report shows it.
// Each has its own key, so that two tabs cannot overwrite each other's labels.
"use strict";

/**
 * A label with every field. `grade` is "0", "1", "2" or "". `z` is the redshift of the Lya peak that was graded, and
 * `corrected` says whether the grader set it. Only grade 0 has a `trueClass`, and it has no redshift.
 */
function makeLabel({ grade = "", z = null, corrected = false, trueClass = "", comment = "" } = {}) {
  if (grade === "0") return { grade, z: null, corrected: false, trueClass, comment };
  return { grade, z: grade || corrected ? z : null, corrected, trueClass: "", comment };
}

class GradeStore {
  static PREFIX = "rrlae:grade:";
  static FORMAT_1_KEY = /^rrlae:([0-9a-f]{12}):(-?\d+)$/; // release 0.1.0: report id and TARGETID -> "GRADE,Z_LYA"

  // TARGETID -> the label's fields, the `report` in which it was last edited, and the cells last `exported`.
  #records = new Map();
  gradedIds = new Set(); // of this report
  unexportedIds = new Set();
  storageFailed = false;

  /** `onExternalChange` is called when another tab changes a label. */
  constructor(onExternalChange) {
    try {
      const keys = Object.keys(localStorage);
      for (const key of keys) this.#loadFormat1(key, localStorage.getItem(key));
      for (const key of keys) this.#load(key, localStorage.getItem(key));
    } catch {
      this.storageFailed = true;
    }
    addEventListener("storage", ({ key, newValue }) => {
      if (newValue && this.#load(key, newValue)) onExternalChange();
    });
  }

  #load(key, value) {
    if (!key.startsWith(GradeStore.PREFIX)) return false;
    this.#setRecord(key.slice(GradeStore.PREFIX.length), JSON.parse(value));
    return true;
  }

  #setRecord(targetid, record) {
    this.#records.set(targetid, record);
    const isChanged = formatLabelCells(makeLabel(record)) !== (record.exported ?? "");
    this.gradedIds[record.grade && CARDS_BY_TARGETID.has(targetid) ? "add" : "delete"](targetid);
    this.unexportedIds[isChanged && this.#isExportable(targetid) ? "add" : "delete"](targetid);
  }

  /** Whether the target is in this report, or was graded in an earlier one in its directory. */
  #isExportable(targetid) {
    return CARDS_BY_TARGETID.has(targetid) || this.#records.get(targetid).report === RUN.id;
  }

  /** Where several old reports graded a target, the one that this report replaced takes precedence. */
  #loadFormat1(key, value) {
    const [, report, targetid] = key.match(GradeStore.FORMAT_1_KEY) ?? [];
    if (!targetid || (this.#records.has(targetid) && report !== RUN.id)) return;
    const [grade, z] = value.split(",");
    this.#setRecord(targetid, { grade, z: Number(z), report });
  }

  /** A cleared label keeps its record, which overrides any of format 1. */
  #save(targetid, record) {
    this.#setRecord(targetid, record);
    try {
      localStorage.setItem(
        GradeStore.PREFIX + targetid,
        JSON.stringify(record, (_, value) => value || undefined),
      );
    } catch {
      this.storageFailed = true;
    }
  }

  getLabel(targetid) {
    return makeLabel(this.#records.get(targetid));
  }

  getGrade(targetid) {
    return this.#records.get(targetid)?.grade ?? "";
  }

  setLabel(targetid, label) {
    this.#save(targetid, { ...makeLabel(label), report: RUN.id, exported: this.#records.get(targetid)?.exported });
  }

  listExportableIds() {
    return [...this.#records.keys()].filter((targetid) => this.#isExportable(targetid));
  }

  markExported(targetid) {
    if (!this.unexportedIds.has(targetid)) return;
    this.#save(targetid, { ...this.#records.get(targetid), exported: formatLabelCells(this.getLabel(targetid)) });
  }
}
