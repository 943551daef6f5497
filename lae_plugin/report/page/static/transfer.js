// Exporting the labels, and merging an exported file into them.
"use strict";

function exportGrades(store) {
  const targetids = store.listExportableIds().sort();
  const rows = targetids.map((targetid) => [targetid, formatLabelCells(store.getLabel(targetid))]);
  const lines = rows.filter(([, cells]) => cells).map((row) => row.join(","));
  if (!lines.length && !store.unexportedIds.size) {
    return "There are no grades to export yet: press 0, 1 or 2 on a card.";
  }
  const href = URL.createObjectURL(new Blob([[CSV_HEADER, ...lines, ""].join("\n")], { type: "text/csv" }));
  Object.assign(document.createElement("a"), { href, download: "grades.csv" }).click();
  for (const targetid of targetids) store.markExported(targetid);
  const absentCount = rows.filter(([targetid, cells]) => cells && !CARDS_BY_TARGETID.has(targetid)).length;
  const absent = absentCount ? ` Of these, no longer in this report: ${formatCount(absentCount)}.` : "";
  return `Targets exported to grades.csv: ${formatCount(lines.length)}.${absent}`;
}

/** Round a TARGETID to the 15 significant digits that a spreadsheet keeps. Some truncate, and others round. */
function getRoundedIds(targetid) {
  const [id, unit] = [BigInt(targetid), 10n ** BigInt(Math.max(targetid.length - 15, 0))];
  return [id, id + unit / 2n].map((value) => String((value / unit) * unit));
}

/**
 * Throw a CsvError if the TARGETIDs of `rows` may have been rounded. One TARGETID that rounding would change proves
 * that they were not. Without one, a row must be in this report, and have its card's redshift if another TARGETID of
 * the report rounds to it.
 */
function checkPrecision(rows) {
  const longRows = rows.filter(({ targetid }) => targetid.length > 15);
  if (longRows.some(({ targetid }) => getRoundedIds(targetid)[0] !== targetid)) return;
  const collisions = new Set([...CARDS_BY_TARGETID.keys()].flatMap((id) => getRoundedIds(id).filter((r) => r !== id)));
  const ambiguous = longRows.find(({ targetid, label }) => {
    const cards = CARDS_BY_TARGETID.get(targetid);
    return !cards || (collisions.has(targetid) && !cards.some((card) => card.Z_LYA === label.z));
  });
  if (ambiguous) throw new CsvError(`TARGETID ${ambiguous.targetid} appears rounded to 15 digits. ${ROUNDING_ADVICE}`);
}

/** Combine two labels of a target, or return undefined if they contradict each other. */
function mergeLabels(local, imported) {
  const differs = (field) => local[field] && imported[field] && local[field] !== imported[field];
  if (differs("grade") || differs("trueClass") || (differs("z") && !isSameLine(local.z, imported.z))) return undefined;
  const grade = local.grade || imported.grade;
  if (grade === "0" && (local.corrected || imported.corrected)) return undefined;
  const { z, corrected } = [local, imported].find((label) => label.corrected) ?? (local.z ? local : imported);
  const comments = new Set([local.comment, imported.comment].flatMap((text) => text.trim().split(" | ")));
  const comment = [...comments].filter(Boolean).join(" | ");
  return { grade, z, corrected, trueClass: local.trueClass || imported.trueClass, comment };
}

/**
 * Merge the CSV `text` into `store`, and return a summary. A label that contradicts the stored one is put in the map
 * `conflicts` instead. Throws a CsvError, before any change, if a row is invalid.
 */
function importGrades(text, store, conflicts) {
  const rows = parseTable(text).map(parseLabelRow);
  checkPrecision(rows);
  const counts = { Imported: 0, "Already present": 0, "Not in this report": 0 };
  conflicts.clear();
  for (const row of rows.filter(({ label }) => formatLabelCells(label))) {
    const card = findBestCard(row.targetid);
    if (!card) {
      counts["Not in this report"]++;
      continue;
    }
    const local = store.getLabel(row.targetid);
    const imported = makeLabel({ ...row.label, z: row.label.z ?? local.z ?? card.Z_LYA });
    const merged = mergeLabels(local, imported);
    if (!merged) conflicts.set(row.targetid, imported);
    else if (formatLabelCells(merged) === formatLabelCells(local)) counts["Already present"]++;
    else {
      counts.Imported++;
      store.setLabel(row.targetid, merged);
      if (formatLabelCells(merged) === formatLabelCells(imported)) store.markExported(row.targetid);
    }
  }
  const summary = Object.entries(counts).map(([name, count]) => `${name}: ${formatCount(count)}.`);
  const examples = [...conflicts.keys()].slice(0, 3).join(", ") + (conflicts.size > 3 ? ", …" : "");
  const advice = ` (${examples}). Your grades are kept; to review them, set the filter Grade to Import conflicts`;
  return `${summary.join(" ")} Conflicts: ${formatCount(conflicts.size)}${conflicts.size ? advice : ""}.`;
}
