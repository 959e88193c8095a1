// Return a function that describes the square at a level-0 point. maps.py packs the bytes.
async function makeReader({ squares, colours }) {
  const inflateBytes = async (packed) => {
    const deflated = new Blob([Uint8Array.from(atob(packed), (character) => character.charCodeAt(0))]);
    const inflated = deflated.stream().pipeThrough(new DecompressionStream("deflate"));
    return new Uint8Array(await new Response(inflated).arrayBuffer());
  };
  const { xs = [], ys = [], final, heldOut, annotated } = squares ?? {};
  const models = await Promise.all(
    [final, heldOut].filter(Boolean).map(async (model) => ({ ...model, bytes: await inflateBytes(model.packed) })),
  );
  const labels = annotated && (await inflateBytes(annotated));
  const planeSize = (xs.length - 1) * (ys.length - 1);
  const createRow = (tag, ...cells) => createElement("tr", {}, ...cells.map((cell) => createElement(tag, {}, ...[cell].flat())));
  const createNote = (text) => createElement("p", { className: "soft" }, text);

  return ([x, y]) => {
    const parts = [createElement("b", {}, `x ${Math.floor(x)}, y ${Math.floor(y)}`)];
    const column = xs.findIndex((edge) => edge > x) - 1;
    const rowIndex = ys.findIndex((edge) => edge > y) - 1;
    const offset = rowIndex * (xs.length - 1) + column;
    if (column < 0 || rowIndex < 0 || !models[0].bytes[offset])
      return { parts: squares ? [...parts, createNote("No tissue is classified here.")] : parts };
    const formatPercent = ({ classes, bytes }, name) =>
      classes.includes(name) ? `${bytes[offset + planeSize * (1 + classes.indexOf(name))]} %` : "–";
    const createSwatch = (colour) => createElement("i", { className: "swatch", style: `background:${colour}` });
    parts.push(
      createElement(
        "table",
        {},
        heldOut ? createRow("th", "", "Final", "Held out") : "",
        ...colours.map(([name, colour]) => createRow("td", [createSwatch(colour), name], ...models.map((model) => formatPercent(model, name)))),
      ),
    );
    if (models[0].bytes[offset] === 2) parts.push(createNote("Unfamiliar: excluded from the fractions."));
    if (labels?.[offset]) parts.push(createElement("p", {}, "Annotated as ", createElement("b", {}, colours[labels[offset] - 1][0])));
    if (heldOut) parts.push(createNote("The final model was trained on this slide's annotations; the held-out model was not."));
    return { parts, square: [xs[column], ys[rowIndex], xs[column + 1] - xs[column], ys[rowIndex + 1] - ys[rowIndex]] };
  };
}
