// Getting files from the user: chosen or dropped, one by one or in folders.

import { byId, setText } from "./dom.js";
import { count, number } from "./format.js";

const MOST_FILES = 2000;
const SYSTEM_FILE = /\/(\._[^/]*|\.DS_Store|thumbs\.db|desktop\.ini)$/i;

/** Call `chosen` with a list of `{ file, name }` whenever the user gives files. */
export function onFiles(chosen) {
  for (const id of ["files", "folder"]) {
    byId(`choose-${id}`).addEventListener("click", () => byId(id).click());
    byId(id).addEventListener("change", ({ target }) => {
      const files = [...target.files];
      target.value = "";
      chosen(sifted(files.map((file) => ({ file, name: file.webkitRelativePath || file.name }))));
    });
  }
  for (const type of ["dragover", "dragleave", "drop"]) {
    document.addEventListener(type, (event) => {
      event.preventDefault();
      byId("drop").classList.toggle("over", type === "dragover");
    });
  }
  document.addEventListener("drop", async ({ dataTransfer }) => {
    byId("try").scrollIntoView();
    try {
      chosen(sifted(await dropped(dataTransfer)));
    } catch (error) {
      setText("choice-note", `A folder could not be read, so nothing was sent. ${error.message}`);
    }
  });
}

async function dropped({ items }) {
  // The items are gone after the first `await`, so they are all read before it.
  const files = [...items].filter((item) => item.kind === "file");
  const given = files.map((item) => [item.webkitGetAsEntry(), item.getAsFile()]);
  const found = [];
  for (const [entry, file] of given) {
    if (entry?.isDirectory) await collect(entry, found);
    else found.push({ file, name: file.name });
  }
  return found;
}

/** Add a folder's files to `found`, and stop early once there are too many. */
async function collect(folder, found) {
  const reader = folder.createReader();
  // Each call gives only some of the entries.
  const more = () => new Promise((resolve, reject) => reader.readEntries(resolve, reject));
  for (let entries = await more(); entries.length; entries = await more()) {
    for (const entry of entries) {
      if (found.length > MOST_FILES) return;
      if (entry.isDirectory) {
        await collect(entry, found);
      } else {
        const file = await new Promise((resolve, reject) => entry.file(resolve, reject));
        found.push({ file, name: entry.fullPath.slice(1) });
      }
    }
  }
}

/** Leave out the system files in folders, and say so. Refuse too many files. */
function sifted(files) {
  if (files.length > MOST_FILES) {
    const limit = `The page takes at most ${number(MOST_FILES)} files at once.`;
    setText("choice-note", `${limit} For more, use “meetsafe scan”.`);
    return [];
  }
  const kept = files.filter(({ name }) => !SYSTEM_FILE.test(name));
  const skipped = files.length - kept.length;
  const notes = kept.length ? [] : ["No files were found."];
  if (skipped) notes.push(`Left out ${count(skipped, "system file")}.`);
  setText("choice-note", notes.join(" "));
  return kept.sort((a, b) => a.name.localeCompare(b.name, "en", { numeric: true }));
}
