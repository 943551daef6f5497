// The page's address. It names only the target or the tab, so a link opens the same object for everyone. The filters
// are in the history entry, which survives a reload but is no part of a link.
"use strict";

const Address = {
  /** Returns {tab, targetid, file, filters, isRowLink}, of which only `tab` is always defined. */
  read() {
    const parameters = new URLSearchParams(location.hash.slice(1).toLowerCase());
    const state = history.state ?? {};
    if (parameters.has("figures")) return { ...state, tab: "figures" };
    const targetid = parameters.get("targetid")?.trim();
    return { ...state, tab: "inspect", targetid, isRowLink: parameters.has("card") }; // release 0.1.0 wrote #card=ROW
  },

  write({ tab, targetid, file, filters }) {
    const hash = tab === "figures" ? "#figures" : targetid ? `#targetid=${encodeURIComponent(targetid)}` : "#";
    history.replaceState({ targetid, file, filters }, "", hash);
    document.title = [tab === "figures" ? "Figures" : targetid, RUN.name, "redrock-lae"].filter(Boolean).join(" · ");
  },

  /** Copy the address, and return a notice. Browsers deny the clipboard to a page served over plain HTTP. */
  async copy() {
    try {
      await navigator.clipboard.writeText(location.href);
      return `Copied ${location.href}`;
    } catch {
      return `Copy this link: ${location.href}`;
    }
  },
};
