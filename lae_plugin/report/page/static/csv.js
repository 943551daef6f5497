// The format of grades.csv: labels to text and back, also after a spreadsheet has saved the file.
"use strict";

const CSV_HEADER = "TARGETID,GRADE,Z_LYA,Z_CORRECTED,TRUE_CLASS,COMMENT";
// A spreadsheet evaluates a cell that starts with one of = + - @, unless an apostrophe precedes it.
const FORMULA_START = /^(?='*[=+\-@])/;
const FORMULA_GUARD = /^'(?='*[=+\-@])/;
const MISSING_VALUE = /^(|nan|n\/a|na|null|none|--)$/i;
const ROUNDING_ADVICE = "A spreadsheet rounds TARGETIDs unless it opens the column as text; use the original export";

class CsvError extends Error {}

/** The cells that follow TARGETID, or "" for an empty label. */
function formatLabelCells({ grade, z, corrected, trueClass, comment }) {
  const text = comment.trim().replace(FORMULA_START, "'").replaceAll('"', '""');
  if (!grade && !corrected && !text) return "";
  return [grade, z, corrected ? "True" : "False", trueClass, text && `"${text}"`].join(",");
}

/** Yield each row as {line, cells}. A quote is special only at the start of a cell. */
function* splitRows(text, delimiter) {
  const pattern = new RegExp(`(?: *"([^"]*(?:""[^"]*)*)" *?|(?! *")([^${delimiter}\\n]*))(${delimiter}|\\n|$)`, "y");
  let [line, cells] = [1, []];
  while (pattern.lastIndex < text.length || cells.length) {
    const [match, quoted, plain, terminator] = pattern.exec(text) ?? [];
    if (match === undefined) throw new CsvError(`line ${line} has an unbalanced quote`);
    cells.push((plain ?? quoted.replaceAll('""', '"')).trim());
    if (terminator !== delimiter) yield { line, cells: cells.splice(0) };
    line += match.split("\n").length - 1;
  }
}

/** The rows below the header, each as {line, COLUMN: text}. Titles and comments may precede the header. */
function parseTable(text) {
  if (text.includes("\ufffd")) throw new CsvError("it is not UTF-8 text; save it as CSV UTF-8");
  const lines = text.split(/\r\n?|\n/);
  const isHeader = (line) => !line.startsWith("#") && /\bTARGETID\b/i.test(line) && /\bGRADE\b/i.test(line);
  const headerIndex = lines.findIndex(isHeader);
  if (headerIndex < 0) throw new CsvError("it has no header with the columns TARGETID and GRADE");
  const delimiter = lines[headerIndex].match(/[,;\t]/)?.[0] ?? " ";
  const body = lines.map((line, index) => (index < headerIndex || line.startsWith("#") ? "" : line)).join("\n");
  const [header, ...rows] = [...splitRows(body, delimiter)].filter(({ cells }) => cells.some(Boolean));
  const names = header.cells.map((name) => name.toUpperCase());
  for (const name of ["TARGETID", "GRADE"]) {
    if (names.filter((other) => other === name).length !== 1) throw new CsvError(`it needs exactly one column ${name}`);
  }
  return rows.map(({ line, cells }) => {
    if (cells.slice(names.length).some(Boolean)) throw new CsvError(`line ${line} has more cells than the header`);
    return { ...Object.fromEntries(names.map((name, index) => [name, cells[index]])), line };
  });
}

/** A row of `parseTable` as {targetid, label}. */
function parseLabelRow(row) {
  const getCell = (name) => (MISSING_VALUE.test(row[name] ?? "") ? "" : row[name]);
  const matchCell = (name, pattern, expected) => {
    const match = getCell(name).match(pattern);
    if (!match) throw new CsvError(`line ${row.line} has ${name} “${row[name] ?? ""}”; expected ${expected}`);
    return match[1] ?? "";
  };
  const targetid = matchCell("TARGETID", /^'?(-?\d+)$/, `all its digits. ${ROUNDING_ADVICE}`);
  const grade = matchCell("GRADE", /^(?:([012])(?:[.,]0*)?)?$/, "0, 1, 2 or a blank");
  const z = Number(matchCell("Z_LYA", /^(-?\d+(?:[.,]\d*)?(?:e[+-]?\d+)?)?$/i, "a number").replace(",", "."));
  if (z > 0 && grade !== "0" && !isObservable(z)) {
    throw new CsvError(`line ${row.line} has Z_LYA ${z}, which puts Lyα outside the spectrum`);
  }
  const corrected = Boolean(matchCell("Z_CORRECTED", /^(?:(true|t|yes|1)|false|f|no|0|)$/i, "True or False"));
  const classPattern = new RegExp(`^(?:(${RUN.trueClasses.join("|")})|LAE|NOT_LAE|)$`, "i");
  const trueClass = matchCell("TRUE_CLASS", classPattern, `one of ${RUN.trueClasses.join(", ")}`).toUpperCase();
  const comment = (row.COMMENT ?? "").replace(FORMULA_GUARD, "").replaceAll("\n", " ");
  return { targetid, label: { grade, z: z > 0 ? z : null, corrected: corrected && z > 0, trueClass, comment } };
}
