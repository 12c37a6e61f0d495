// The token: its form, and the header that carries it. It is kept until the tab closes.

import { byId, setText } from "./dom.js";

const KEY = "meetsafe-token";
const token = () => sessionStorage.getItem(KEY) ?? "";

export function authorization() {
  // A header holds bytes, and the service compares them with the token's UTF-8.
  const bytes = String.fromCharCode(...new TextEncoder().encode(token()));
  return bytes ? { Authorization: `Bearer ${bytes}` } : {};
}

export const tokenProblem = () =>
  token() ? "The token is wrong." : "The service needs its token.";

export function showToken(accepted) {
  const wrong = !accepted && token() !== "";
  byId("sign-in").hidden = accepted && !token();
  byId("token").setAttribute("aria-invalid", wrong);
  byId("token-state").className = wrong ? "problem" : "quiet";
  setText("token-state", accepted ? "The token was accepted." : tokenProblem());
}

export function onToken(entered) {
  byId("token").value = token();
  byId("token-form").addEventListener("submit", (event) => {
    event.preventDefault();
    sessionStorage.setItem(KEY, byId("token").value.trim());
    setText("token-state", "Checking…");
    entered();
  });
}
