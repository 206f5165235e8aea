// Markup comes only from the server, which has escaped it. A model's text as it streams is only ever set as text.
const parse = (html) => Object.assign(document.createElement("template"), { innerHTML: html }).content;

function localise(root) {
  for (const time of root.querySelectorAll("time")) {
    const date = new Date(time.dateTime);
    time.textContent = date.toLocaleString([], { dateStyle: "medium", timeStyle: "short" });
    time.title = date.toString();
  }
  return root;
}

function follow(timeline) {
  const { base, seen } = timeline.dataset;
  const [typing, notice] = ["typing", "notice"].map((id) => document.getElementById(id));
  let refreshing = null;

  // A part is swapped only when it has changed, so that a reason which is being typed stays.
  async function refresh() {
    const response = await fetch(`${base}/standing`);
    if (!response.ok || response.redirected) return;
    for (const part of [...localise(parse(await response.text())).children]) {
      const shown = document.getElementById(part.id);
      if (shown.innerHTML !== part.innerHTML) shown.replaceWith(part);
    }
  }
  const refreshSoon = () => (refreshing ??= setTimeout(() => ((refreshing = null), refresh().catch(() => {})), 300));

  function keepingTheEndInView(change) {
    const isAtEnd = scrollY > 0 && innerHeight + scrollY >= document.documentElement.scrollHeight - 80;
    change();
    if (isAtEnd) scrollTo(0, document.documentElement.scrollHeight);
  }

  const source = new EventSource(`${base}/live?after=${seen}`);
  source.addEventListener("entries", ({ data }) => {
    keepingTheEndInView(() => (timeline.append(parse(JSON.parse(data))), (typing.textContent = "")));
    refreshSoon();
  });
  source.addEventListener("text", ({ data }) => keepingTheEndInView(() => typing.append(JSON.parse(data))));
  source.addEventListener("child", refreshSoon);
  source.onopen = () => ((notice.textContent = ""), refreshSoon());
  source.onerror = () => {
    const isClosed = source.readyState === EventSource.CLOSED;
    notice.textContent = isClosed ? "This page is no longer live. Reload it." : "Reconnecting…";
  };

  document.addEventListener("submit", async (event) => {
    const { target: form, submitter } = event;
    if (!("stay" in form.dataset)) return;
    event.preventDefault();
    const request = { method: "POST", body: new URLSearchParams(new FormData(form)), redirect: "manual" };
    submitter.disabled = true;
    try {
      const response = await fetch(submitter.getAttribute("formaction") ?? form.action, request);
      const isDone = response.type === "opaqueredirect";
      notice.textContent = isDone ? "" : parse(await response.text()).getElementById("problem").textContent;
      if (isDone) form.reset();
    } catch {
      notice.textContent = "The server cannot be reached.";
    }
    submitter.disabled = false;
    if (notice.textContent) notice.scrollIntoView({ block: "nearest" });
    refreshSoon();
  });
}

// The current step is opened, with its calls and their results.
function move(timeline, by) {
  const steps = [...timeline.querySelectorAll(".step")];
  const now = steps.findIndex((step) => step.classList.contains("current"));
  const next = now < 0 ? steps.at(by > 0 ? 0 : -1) : steps[now + by];
  if (!next) return;
  for (const [step, isCurrent] of [[steps[now], false], [next, true]]) {
    step?.classList.toggle("current", isCurrent);
    for (let entry = step; entry && (entry === step || !entry.matches(".step")); entry = entry.nextElementSibling) {
      for (const details of entry.querySelectorAll("details")) details.open = isCurrent;
    }
  }
  next.scrollIntoView({ block: "start" });
}

localise(document);
const timeline = document.getElementById("timeline");
if (timeline) {
  follow(timeline);
  for (const button of document.querySelectorAll("[data-step]")) {
    button.addEventListener("click", () => move(timeline, Number(button.dataset.step)));
  }
  document.addEventListener("keydown", ({ key, target, ctrlKey, metaKey }) => {
    const by = { j: 1, k: -1 }[key];
    if (by && !ctrlKey && !metaKey && !target.matches("input, textarea")) move(timeline, by);
  });
}
