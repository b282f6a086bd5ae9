// A modal form. Each has its own element, so a late reply to one cannot touch the next.

import { rememberFocus } from "../focus.js";
import { refresh } from "../state/polling.js";
import { h, render } from "../vendor/preact.mjs";
import { toast } from "./toast.js";

const SLOW_MS = 2000;
const STILL_WAITING = "Waiting for the server. The search may still be starting.";

// `fields` are pairs of a label and an input with a name. `submit(values, options)` gets their
// FormData, and options for `post`. The form stays open, with the error, if that fails.
export function ask({
  title,
  words,
  fields = [],
  verb,
  submit,
  final = false,
  cancellable = true,
}) {
  const dialog = document.body.appendChild(document.createElement("dialog"));
  const restoreFocus = rememberFocus();
  const withdrawal = new AbortController();
  const options = {
    signal: withdrawal.signal,
    key: crypto.getRandomValues(new Uint32Array(4)).join("-"),
  };
  const [titleId, wordsId] = ["title", "words"].map((part) => `${part}-${options.key}`);
  const close = () => dialog.close();
  let waiting = null; // words, while a request is under way

  async function onSubmit(event) {
    event.preventDefault();
    if (waiting) return;
    show("Sending…", null);
    const slow = setTimeout(() => show(STILL_WAITING, null), SLOW_MS);
    try {
      await submit(new FormData(event.target), options);
      show(null, null);
      close();
    } catch (failure) {
      show(null, failure.message);
    }
    clearTimeout(slow);
    refresh();
  }

  function show(waitingNow, error) {
    waiting = waitingNow;
    render(
      h(
        "form",
        { onSubmit },
        h("h2", { id: titleId }, title),
        h("p", { id: wordsId, class: "note" }, words),
        fields.map(([label, input]) => h("label", {}, h("span", {}, label), input)),
        error && h("p", { class: "error", role: "alert" }, error),
        h("p", { class: "sending", role: "status" }, waiting),
        h(
          "div",
          { class: "actions" },
          cancellable && h("button", { type: "button", onClick: close }, "Back"),
          h(
            "button",
            { type: "submit", class: final ? "final" : "", "aria-disabled": Boolean(waiting) },
            verb,
          ),
        ),
      ),
      dialog,
    );
  }

  dialog.onclose = () => {
    if (waiting) toast("Withdrawn. If the server had already taken it, the page will show that.");
    withdrawal.abort();
    removeEventListener("hashchange", close);
    dialog.remove();
    restoreFocus();
  };
  addEventListener("hashchange", close); // a form is about the search that was open
  dialog.setAttribute("aria-labelledby", titleId);
  dialog.setAttribute("aria-describedby", wordsId);
  show(null, null);
  dialog.showModal();
}
