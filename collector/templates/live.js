// Keeps a page up to date, and sends what its buttons ask to the API. The token stays in this tab.

const REFRESH_MS = 2000;
const notice = document.getElementById("notice");
const signIn = document.getElementById("sign-in");
const signOut = document.getElementById("sign-out");
let shown = "";
let isPressed = false;

function request(url, method) {
  const token = sessionStorage.getItem("token");
  const headers = token ? { Authorization: `Bearer ${token}` } : {};
  return fetch(url, { method, headers, signal: AbortSignal.timeout(60000) });
}

function showAccess(needsToken) {
  signIn.hidden = !needsToken;
  signOut.hidden = needsToken || !sessionStorage.getItem("token");
}

async function refresh() {
  try {
    const response = await request(location.href, "GET");
    const page = new DOMParser().parseFromString(await response.text(), "text/html");
    const main = page.querySelector("main");
    // Nothing may move beneath a click, or take away what a person is copying.
    if (main.innerHTML !== shown && !isPressed && getSelection().toString() === "") {
      shown = main.innerHTML;
      const focused = document.activeElement?.closest("main *")?.outerHTML;
      document.querySelector("main").replaceWith(main);
      document.title = page.title;
      [...main.querySelectorAll("a, button")].find((it) => it.outerHTML === focused)?.focus({ preventScroll: true });
    }
    if (response.status === 401) showAccess(true);
    document.body.classList.remove("stale");
  } catch {
    document.body.classList.add("stale");
  }
}

async function keepFresh() {
  const isCostly = document.querySelector('[data-refresh="never"]');
  if (!document.hidden && !isCostly && (signIn.hidden || !document.getElementById("needs-token"))) await refresh();
  setTimeout(keepFresh, REFRESH_MS);
}

async function act(button) {
  button.disabled = true;
  try {
    const response = await request(`/api/v1/${button.dataset.post}`, "POST");
    notice.textContent = response.ok ? "Recorded." : await response.text();
    showAccess(response.status === 401 || response.status === 403);
  } catch {
    notice.textContent = "The collector did not answer; the events show whether it acted.";
  }
  button.disabled = false;
  await refresh();
}

document.addEventListener("click", (event) => {
  const button = event.target.closest("button[data-post]");
  if (button) act(button);
  if (event.target.closest("button[data-sign-in]")) showAccess(true);
});
document.addEventListener("pointerdown", () => (isPressed = true));
for (const end of ["pointerup", "pointercancel", "contextmenu"]) document.addEventListener(end, () => (isPressed = false));
signIn.addEventListener("submit", (event) => {
  event.preventDefault();
  sessionStorage.setItem("token", signIn.querySelector("input").value.trim());
  signIn.reset();
  notice.textContent = "";
  showAccess(false);
  refresh();
});
signOut.addEventListener("click", () => {
  sessionStorage.removeItem("token");
  location.reload();
});

showAccess(Boolean(document.getElementById("needs-token")) && !sessionStorage.getItem("token"));
keepFresh();
