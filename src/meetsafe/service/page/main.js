// Connects the parts of the page, and starts it.

import { add, connectButtons, retryAfterToken } from "./batch.js";
import { byId } from "./dom.js";
import { onFiles } from "./files.js";
import { onToken } from "./token.js";
import { refresh } from "./traffic.js";

onFiles(add);
connectButtons();
onToken(async () => {
  if (await refresh()) retryAfterToken();
});
byId("period").addEventListener("change", refresh);
// Browsers slow the timers of a tab that is out of sight.
document.addEventListener("visibilitychange", () => document.hidden || refresh());
refresh();
