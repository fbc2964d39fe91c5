// Fetches the page again every few seconds, and swaps in the parts that have changed.

const INTERVAL_MS = 2000;
const TIMEOUT_MS = 10000;
const pause = document.getElementById("pause");
const connection = document.getElementById("connection");
let lastHeard = new Date();

/** @param {Document} fresh */
function adopt(fresh) {
  const focused = document.activeElement?.id;
  const selection = getSelection();
  document.title = fresh.title;
  for (const part of document.querySelectorAll("[data-live]")) {
    const next = fresh.getElementById(part.id);
    // Someone who is copying a name must not lose it.
    const isSelected = selection?.isCollapsed === false && selection.containsNode(part, true);
    if (next && !isSelected && !next.isEqualNode(part)) part.replaceWith(next);
  }
  if (focused) document.getElementById(focused)?.focus({ preventScroll: true });
}

/** @param {HTMLElement} notice */
async function refresh(notice) {
  try {
    const answer = await fetch(location.href, { signal: AbortSignal.timeout(TIMEOUT_MS) });
    if (answer.status === 401) return location.reload();
    if (!answer.ok) throw new Error(answer.statusText);
    adopt(new DOMParser().parseFromString(await answer.text(), "text/html"));
    lastHeard = new Date();
    notice.textContent = "";
  } catch {
    notice.textContent = `The manager does not answer. This is from ${lastHeard.toLocaleTimeString()}.`;
  }
}

// A link's key is in a cookie by now, and should not stay in the address bar.
const address = new URL(location.href);
address.searchParams.delete("key");
history.replaceState(null, "", address);

if (pause && connection) {
  pause.addEventListener("click", () => {
    pause.ariaPressed = String(pause.ariaPressed !== "true");
  });
  for (;;) {
    await new Promise((resolve) => setTimeout(resolve, INTERVAL_MS));
    if (pause.ariaPressed !== "true" && !document.hidden) await refresh(connection);
  }
}

export {};
