// Building the page. Text always goes in as text, never as HTML.

export const byId = (id) => document.getElementById(id);

export function element(tag, className, ...children) {
  const made = document.createElement(tag);
  made.className = className;
  made.append(...children);
  return made;
}

/** Set an element's text only if it differs, since screen readers announce every change. */
export function setText(id, text) {
  if (byId(id).textContent !== text) byId(id).textContent = text;
}

/** Replace an element's children only if they differ, so that a selection survives an update. */
export function fill(id, ...children) {
  const next = byId(id).cloneNode();
  next.append(...children);
  if (!next.isEqualNode(byId(id))) byId(id).replaceChildren(...next.childNodes);
}
