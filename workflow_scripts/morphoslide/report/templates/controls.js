// The URL's query holds the state of every control with data-parameter, so Back and links show the same page.
const urlQuery = {
  get: (name) => new URLSearchParams(location.search).get(name),
  set(values) {
    const url = new URL(location);
    for (const [name, value] of Object.entries(values))
      if (value === null) url.searchParams.delete(name);
      else url.searchParams.set(name, value);
    history.replaceState(null, "", url.href.replaceAll("%2C", ","));
  },
};

function createElement(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

const restorers = [...document.querySelectorAll("[data-parameter]")].map((control) => {
  const name = control.dataset.parameter;
  const isCheckbox = control.type === "checkbox";
  const getValue = () => (isCheckbox ? String(+control.checked) : control.value);
  const defaultValue = isCheckbox ? String(+control.defaultChecked) : (control.options?.[0].value ?? control.defaultValue);
  control.addEventListener("input", () => urlQuery.set({ [name]: getValue() === defaultValue ? null : getValue() }));
  return () => {
    const value = urlQuery.get(name) ?? defaultValue;
    if (isCheckbox) control.checked = value === "1";
    else control.value = value;
    if (control.selectedIndex === -1) control.value = defaultValue;
    control.dispatchEvent(new Event("input", { bubbles: true }));
  };
});

// A select shows those elements of its data-group whose data-key is its value.
for (const select of document.querySelectorAll("select[data-parameter]"))
  select.addEventListener("input", () => {
    for (const section of document.querySelectorAll(`[data-group="${CSS.escape(select.dataset.parameter)}"]`))
      section.classList.toggle("unselected", section.dataset.key !== select.value);
  });

const restoreControls = () => restorers.forEach((restorer) => restorer());
addEventListener("DOMContentLoaded", restoreControls);
addEventListener("pageshow", restoreControls);
addEventListener("popstate", restoreControls);

const dialog = document.querySelector("dialog");
dialog.addEventListener("click", () => dialog.close());
for (const picture of document.querySelectorAll("button.picture"))
  picture.addEventListener("click", () => {
    dialog.replaceChildren(picture.cloneNode(true));
    dialog.showModal();
  });

document.documentElement.style.setProperty("--title", `"${CSS.escape(document.title)}"`);
let closedDetails = [];
addEventListener("beforeprint", () => {
  closedDetails = [...document.querySelectorAll("details:not([open])")];
  closedDetails.forEach((details) => (details.open = true));
});
addEventListener("afterprint", () => closedDetails.forEach((details) => (details.open = false)));
