// Which element receives a key. No key may act on a card that the grader is not looking at.
"use strict";

const MIN_REPEAT_INTERVAL_MS = 70; // browsers ignore more than 200 changes of the address in 10 s
const SELECT_KEYS = ["tab", " ", "enter", "arrowup", "arrowdown"];

/** `moves` and `actions` map lower-case keys to functions. Only moves repeat while a key is held. */
function listenForKeys(moves, actions) {
  let lastTime = 0;
  addEventListener("keydown", (event) => {
    const { target, repeat, timeStamp } = event;
    const key = event.key?.toLowerCase();
    if (event.ctrlKey || event.metaKey || event.altKey || event.isComposing) return;
    if ($("help").open) {
      if (key === "?" && !repeat) $("help").close();
      return;
    }
    if (target.matches("input")) {
      if (key === "enter" || key === "escape") target.blur();
      return;
    }
    if ($("inspect").hidden || (target.matches("select") && SELECT_KEYS.includes(key))) return;
    const action = moves[key] ?? actions[key];
    if (!action) return;
    event.preventDefault();
    if (repeat && (!moves[key] || timeStamp - lastTime < MIN_REPEAT_INTERVAL_MS)) return;
    lastTime = timeStamp;
    action();
  });
  // A control that kept the focus would take the next key: Space and Enter click a button again.
  addEventListener("click", ({ target }) => target.closest("button")?.blur());
  addEventListener("change", ({ target }) => target.matches("select") && target.blur());
}
