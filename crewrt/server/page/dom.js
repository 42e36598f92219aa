// Build elements. Children that are strings become text nodes, so nothing here can parse HTML.

/** `el("p.soft", { title: "…" }, "text", child)`. A null or false child or attribute is left out. */
export function el(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag);
  element.classList.add(...classes);
  const attributes = children[0]?.constructor === Object ? children.shift() : {};
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") element[name] = value;
    else if (isGiven(value)) element.setAttribute(name, value === true ? "" : value);
  }
  return fill(element, ...children);
}

export function fill(element, ...children) {
  element.replaceChildren(...children.flat().filter(isGiven));
  return element;
}

const isGiven = value => value != null && value !== false;

/** Leaves equal text alone, so that a selection in it survives. */
export function setText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

export function icon(name) {
  const [svg, use] = ["svg", "use"].map(tag => document.createElementNS("http://www.w3.org/2000/svg", tag));
  svg.setAttribute("viewBox", "0 0 16 16");
  svg.setAttribute("class", "icon");
  svg.setAttribute("aria-hidden", "true");
  use.setAttribute("href", `#icon-${name}`);
  svg.append(use);
  return svg;
}

export const field = (label, control, hint) =>
  el("label.field", el("span", label, hint && el("small", ` ${hint}`)), control);

export const notice = (title, text, ...more) => el("div.notice", el("h1", title), el("p.soft", text), ...more);

export const problemLine = () => el("p.problem", { role: "alert" });

/** An event handler that runs one `action` at a time, and shows in `problem` why it failed. */
export function attempt(problem, action) {
  let isBusy = false;
  return async event => {
    event.preventDefault();
    if (isBusy || event.detail > 1) return; // a double click's second half may land on the next request's button
    isBusy = true;
    problem.textContent = "";
    try {
      await action();
    } catch (error) {
      problem.textContent = error.message;
    } finally {
      isBusy = false;
    }
  };
}

/** Enter makes a new line in a text area, so Ctrl+Enter sends its form. */
export function submitOnCtrlEnter(event) {
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) event.currentTarget.requestSubmit();
}
