// What all parts build the page with. A string only ever becomes a text node, and is never parsed as HTML.

const COPIED_MS = 1500;

export const byId = (id) => document.getElementById(id);

/** `name` is a tag with an optional class, as in "p.ending". A child is a node, a string, or an array of them. */
export function element(name, ...children) {
  const [tag, className] = name.split(".");
  const made = document.createElement(tag);
  if (className) made.className = className;
  for (const child of children.flat()) made.append(child);
  return made;
}

/** Leaves equal text alone, so that a selection stays and a screen reader does not repeat it. */
export function setText(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

/** The same for nodes. */
export function setChildren(parent, nodes) {
  const old = parent.children;
  const isSame = old.length === nodes.length && nodes.every((node, index) => node.isEqualNode(old[index]));
  if (!isSame) parent.replaceChildren(...nodes);
}

export function button(name, label, onclick) {
  return Object.assign(element(name, label), { type: "button", onclick });
}

export function copyButton(readText) {
  const made = button("button.quiet", "Copy", async () => {
    made.textContent = (await copy(readText())) ? "Copied" : "Not copied";
    setTimeout(() => (made.textContent = "Copy"), COPIED_MS);
  });
  made.setAttribute("aria-live", "polite");
  return made;
}

async function copy(text) {
  try {
    await navigator.clipboard.writeText(text);
    return true;
  } catch {
    // A page that came over plain HTTP from another machine has only the older way.
    const fill = (event) => {
      event.clipboardData.setData("text/plain", text);
      event.preventDefault();
    };
    document.addEventListener("copy", fill);
    const isCopied = document.execCommand("copy");
    document.removeEventListener("copy", fill);
    return isCopied;
  }
}

export const count = (number) => number.toLocaleString("en");

export function size(bytes) {
  const power = Math.min(4, Math.floor(Math.log2(Math.max(bytes, 1)) / 10));
  return `${(bytes / 1024 ** power).toFixed(power ? 1 : 0)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

/** Only the whole is 100%, so that a few misses are not rounded away. */
export function percent(part, whole, digits = 0) {
  const rounded = ((100 * part) / whole).toFixed(digits);
  return `${part < whole && Number(rounded) === 100 ? (100 - 10 ** -digits).toFixed(digits) : rounded}%`;
}
