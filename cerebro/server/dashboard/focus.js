// Keeping the user's place while the page changes.

// Returns a function that, if the focused element has gone since, focuses the nearest that is left.
export function rememberFocus() {
  const lineage = [];
  for (let each = document.activeElement; each; each = each.parentElement) lineage.push(each);
  return () => {
    if (document.activeElement !== document.body || lineage[0] === document.body) return;
    const controls = (each) =>
      each === lineage[0] ? each : each.querySelector("button, input, a");
    lineage
      .filter((each) => each.isConnected)
      .map(controls)
      .find(Boolean)
      ?.focus({ preventScroll: true });
  };
}

// The second click of a double click is dropped if the first has put something else under it.
let firstTarget = null;
addEventListener(
  "click",
  (event) => {
    if (event.detail === 1) firstTarget ??= event.target;
    if (event.detail < 2 || firstTarget?.closest("label, button")?.contains(event.target)) return;
    if (event.target === firstTarget) return;
    event.preventDefault();
    event.stopPropagation();
  },
  { capture: true },
);
addEventListener("mousedown", (event) => event.detail === 1 && (firstTarget = null), {
  capture: true,
});

let byTouch = matchMedia("(hover: none)").matches;
addEventListener("pointerdown", (event) => (byTouch = event.pointerType === "touch"), {
  capture: true,
});

// Whether the user may be about to press something in these elements, or has a form open.
// A finger gives no warning before it taps, so on a touch screen that is always so.
export const mayAimAt = (selector) =>
  byTouch ||
  Boolean(document.querySelector(`:is(${selector}):is(:hover, :has(:focus-visible)), dialog`));
