"use strict";
const byId = (id) => document.getElementById(id);
const headers = () => (byId("token").value ? { Authorization: `Bearer ${byId("token").value}` } : {});

async function rowFor(file) {
  const body = new FormData();
  body.append("image", file);
  try {
    const response = await fetch("v1/scan", { method: "POST", body, headers: headers() });
    if (response.status === 401) byId("sign-in").hidden = false;
    const reply = await response.json();
    return reply.results ? reply.results[0] : { error: reply.detail };
  } catch (error) {
    return { error: `no answer from the service (${error.message})` };
  }
}

function described(row) {
  if ("error" in row) return ["error", "Not checked", row.error];
  const parts = [row.class_name ? `${row.class_name} (${row.label})` : `class ${row.label}`];
  if (row.signal) parts.push(`signal ${row.signal}`);
  if ("p_value" in row) parts.push(`p-value ${row.p_value.toPrecision(2)}`);
  return row.flagged ? ["flagged", "Flagged", parts.join(" · ")] : ["passed", "Passed", parts.join(" · ")];
}

function listed(file) {
  const item = byId("row").content.firstElementChild.cloneNode(true);
  const picture = item.querySelector("img");
  picture.src = URL.createObjectURL(file);
  picture.onload = picture.onerror = () => URL.revokeObjectURL(picture.src);
  item.querySelector("small").textContent = file.name;
  return item;
}

async function scan(files) {
  const items = files.map(listed);
  byId("results").prepend(...items);
  for (const [place, item] of items.entries()) {
    const [kind, verdict, details] = described(await rowFor(files[place]));
    item.className = kind;
    item.querySelector("b").textContent = verdict;
    item.querySelector("span").textContent = details;
  }
  const { drift } = await (await fetch("healthz", { headers: headers() })).json();
  byId("drift").textContent = drift;
  byId("drift").hidden = !drift;
}

byId("files").addEventListener("change", ({ target }) => {
  scan([...target.files]);
  target.value = "";
});
for (const name of ["dragover", "dragleave", "drop"]) {
  document.addEventListener(name, (event) => {
    event.preventDefault();
    byId("drop").classList.toggle("over", name === "dragover");
    if (name === "drop") scan([...event.dataTransfer.files]);
  });
}
