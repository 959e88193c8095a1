const table = document.querySelector("#slide-table");
const rows = new Map([...table.tBodies[0].rows].map((row) => [row.dataset.stem, row]));

function showSlides() {
  const slides = selectSlides();
  table.tBodies[0].replaceChildren(...slides.map((slide) => rows.get(slide.stem)));
  for (const link of table.querySelectorAll("tbody a")) link.search = getListQuery();
  for (const { parentElement, value } of table.querySelectorAll("th button"))
    parentElement.ariaSort = { [value]: "ascending", [`-${value}`]: "descending" }[urlQuery.get("sort")] ?? null;
  document.querySelector("#listed").textContent = slides.length < rows.size ? `${slides.length} of ${rows.size} shown.` : "";
}

for (const button of table.querySelectorAll("th button"))
  button.addEventListener("click", () => {
    urlQuery.set({ sort: (urlQuery.get("sort") === button.value ? "-" : "") + button.value });
    showSlides();
  });
document.querySelector("#slide-controls").addEventListener("input", showSlides);
