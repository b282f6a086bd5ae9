// The one form that asks for something.

import { $, html } from "./dom.js";

// `fields` are pairs of a label and an input. The form stays open, with the error, if `submit` fails.
export function ask({ title, words, fields = [], verb, submit, cancellable = true }) {
  const dialog = $("dialog");
  const error = html("pre", { class: "error", role: "alert", hidden: true });
  const go = html("button", { type: "submit" }, verb);

  async function onsubmit(event) {
    event.preventDefault();
    go.disabled = true;
    try {
      await submit();
      dialog.close();
    } catch (refusal) {
      error.textContent = refusal.message;
      error.hidden = false;
    }
    go.disabled = false;
  }

  const back = html("button", { type: "button", onclick: () => dialog.close() }, "Back");
  dialog.replaceChildren(
    html(
      "form",
      { onsubmit },
      html("h2", {}, title),
      html("p", { class: "note" }, words),
      fields.map(([label, input]) => html("label", {}, html("span", {}, label), input)),
      error,
      html("div", { class: "actions" }, cancellable && back, go),
    ),
  );
  dialog.showModal();
}
