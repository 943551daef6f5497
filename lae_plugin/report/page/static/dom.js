// Helpers for elements and text.
"use strict";

const $ = (id) => document.getElementById(id);

/** Create an element. Strings among `children` become text, never markup. */
function createElement(tag, className, ...children) {
  const element = Object.assign(document.createElement(tag), { className });
  element.append(...children);
  return element;
}

/** Set the text of an element, and hide it if `text` is empty. */
function setMessage(id, text) {
  Object.assign($(id), { textContent: text, hidden: !text });
}

const showNotice = (text) => setMessage("notice", text);

/** Format with `digits` decimals. Null gives a dash, and a value that rounds to zero has no sign. */
const formatNumber = (value, digits) => value?.toFixed(digits).replace(/^-(?=[0.]+$)/, "") ?? "–";
const formatCount = (count) => count.toLocaleString("en");
