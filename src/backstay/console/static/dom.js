// Builds and updates elements. A string only ever becomes a text node or an attribute's value.

export const $ = (selector) => document.querySelector(selector);

/** h("p.muted", {title: "x"}, "text", child, [more]). False, null and "" are left out. */
export function h(name, ...parts) {
  const [tag, ...classes] = name.split(".");
  const element = document.createElement(tag);
  if (classes.length) element.className = classes.join(" ");
  if (parts[0]?.constructor === Object) {
    for (const [key, value] of Object.entries(parts.shift())) {
      if (key === "style") Object.assign(element.style, value);
      else element.setAttribute(key, value);
    }
  }
  element.append(...present(parts));
  return element;
}

const present = (parts) => parts.flat(Infinity).filter((part) => part || part === 0);

/** Changes only what differs, so that focus, selection and scrolling outlive a refresh. */
export function show(parent, ...parts) {
  const next = document.createDocumentFragment();
  next.append(...present(parts));
  updateChildren(parent, next);
}

function updateChildren(parent, next) {
  const olds = [...parent.childNodes];
  const news = [...next.childNodes];
  news.forEach((node, i) => (olds[i] ? update(olds[i], node) : parent.append(node)));
  for (const old of olds.slice(news.length)) old.remove();
}

function update(old, next) {
  if (old.isEqualNode(next)) return;
  if (old.nodeName !== next.nodeName || !(old instanceof Element)) return old.replaceWith(next);
  for (const name of old.getAttributeNames()) {
    if (!next.hasAttribute(name) && name !== "open") old.removeAttribute(name);
  }
  for (const { name, value } of next.attributes) {
    if (name === "style") old.style.cssText = value; // the policy forbids setting the attribute
    else if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  }
  updateChildren(old, next);
}
