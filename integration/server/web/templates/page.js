// Chromium's back/forward cache restores a page despite `no-store`, so its login would not be checked again.
onpagehide = event => { document.documentElement.hidden = event.persisted };
onpageshow = event => { if (event.persisted) location.reload() };

const REFRESH_INTERVAL_MS = 3000;

// Changes only the nodes that differ, so that the focus, the selection and the scroll position stay.
function updateNode(node, expected) {
  if (node.isEqualNode(expected)) return;
  if (node.nodeName !== expected.nodeName || node.nodeType !== Node.ELEMENT_NODE) return node.replaceWith(expected);
  for (const name of node.getAttributeNames()) if (!expected.hasAttribute(name)) node.removeAttribute(name);
  for (const { name, value } of expected.attributes) node.setAttribute(name, value);
  const children = [...node.childNodes], expectedChildren = [...expected.childNodes];
  children.slice(expectedChildren.length).forEach(child => child.remove());
  expectedChildren.forEach((child, index) => children[index] ? updateNode(children[index], child) : node.append(child));
}

async function refreshProgress() {
  const response = await fetch(location.href, { redirect: "manual" }).catch(() => null);
  if (response?.type === "opaqueredirect") return location.reload();  // the login has ended
  document.getElementById("outage").hidden = Boolean(response?.ok);
  if (!response?.ok) return;
  const expected = new DOMParser().parseFromString(await response.text(), "text/html").querySelector("main");
  const main = document.querySelector("main"), focusedUrl = document.activeElement.href;
  updateNode(main, expected);
  if (focusedUrl && document.activeElement.href !== focusedUrl) {  // its row has moved
    [...main.querySelectorAll("a")].find(link => link.href === focusedUrl)?.focus({ preventScroll: true });
  }
}

function scheduleRefresh() {
  if (!document.querySelector("main[data-live]")) return;
  setTimeout(() => refreshProgress().finally(scheduleRefresh), REFRESH_INTERVAL_MS);
}

addEventListener("DOMContentLoaded", scheduleRefresh);
