// One file in the list of results.

import { byId } from "./dom.js";
import { caveat, details, why } from "./why.js";

const VERDICTS = { error: "Not checked", flagged: "Flagged", passed: "Passed", waiting: "Waiting" };

let made = 0;

export class Result {
  constructor({ file, name }, retry) {
    this.file = file;
    this.item = byId("result").content.firstElementChild.cloneNode(true);
    this.item.dataset.place = made++;
    this.part(".name").textContent = name;
    this.part("img").src = URL.createObjectURL(file);
    // Browsers cannot show every format that the service reads.
    this.part("img").addEventListener("error", ({ target }) => (target.hidden = true));
    this.part("button").setAttribute("aria-label", `Retry ${name}`);
    this.part("button").addEventListener("click", () => retry(this));
  }

  part(selector) {
    return this.item.querySelector(selector);
  }

  get kind() {
    if (this.row === null) return "waiting";
    if ("error" in this.row) return "error";
    return this.row.flagged ? "flagged" : "passed";
  }

  /** Show the service's row, or null while there is none. */
  show(row, harmless = []) {
    this.row = row;
    this.part(".verdict").textContent = VERDICTS[this.kind];
    this.part(".why").textContent = row && why(row, harmless);
    this.part(".caveat").textContent = row && caveat(row);
    this.part(".details").textContent = row && details(row);
    this.part("button").hidden = this.kind !== "error";
    this.moveToList();
  }

  /** Move to the list for this kind of result, in the order in which the files were given. */
  moveToList() {
    this.item.remove();
    const list = byId("results").querySelector(`ul.${this.kind}`);
    const place = (item) => Number(item.dataset.place);
    let before = list.lastElementChild;
    while (before && place(before) > place(this.item)) before = before.previousElementSibling;
    if (before) before.after(this.item);
    else list.prepend(this.item);
  }

  remove() {
    URL.revokeObjectURL(this.part("img").src);
    this.item.remove();
  }
}
