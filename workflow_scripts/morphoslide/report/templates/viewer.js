// Leaflet's plane is level-0 pixels from the scanned area's corner, and at zoom 0 they are the screen's.
const data = JSON.parse(document.querySelector("#viewer-data").textContent);
const { area } = data;
const TILE_PX = 512;
const CLOSE_MPP = 1.5;
const FINEST_MPP = 0.06;
const [stage, locator, overview, readout] = ["stage", "locator", "overview", "readout"].map((id) => document.getElementById(id));
const getControl = (name) => document.querySelector(`[data-parameter=${name}]`);

const showProblem = (text) => Object.assign(document.querySelector("#problem"), { hidden: false, textContent: text.replaceAll("`", "") });

const toPlane = ([x, y]) => L.latLng(y - area.y, x - area.x);
const toSlide = ({ lat, lng }) => [lng + area.x, lat + area.y];
const toBounds = ([x, y, width, height]) => L.latLngBounds(toPlane([x, y]), toPlane([x + width, y + height]));
const mppToZoom = (mpp) => Math.log2(area.mpp / mpp);
const slideBounds = toBounds([area.x, area.y, area.width, area.height]);
const parseQueryNumbers = (name, count) => {
  const values = (urlQuery.get(name) || "x").split(",").map(Number);
  return values.length === count && values.every(Number.isFinite) ? values : null;
};

const map = L.map(stage, {
  crs: L.extend({}, L.CRS.Simple, { transformation: new L.Transformation(1, 0, 1, 0) }),
  minZoom: -12,
  maxZoom: Math.min(5, Math.ceil(mppToZoom(FINEST_MPP))),
  zoomSnap: 0,
  wheelPxPerZoomLevel: 40,
  maxBounds: slideBounds.pad(1),
  attributionControl: false,
  fadeAnimation: false,
  preferCanvas: true,
});
map.setMinZoom(Math.min(0, Math.floor(map.getBoundsZoom(slideBounds)) - 1));
// The initial view never counts as close, so that even a tiny slide opens on its map.
const isClose = () => map.getZoom() >= Math.max(mppToZoom(CLOSE_MPP), Math.min(map.getBoundsZoom(slideBounds) + 0.5, mppToZoom(0.3)));
for (const [order, pane] of ["stain", "classes", "nuclei"].entries()) map.createPane(pane).style.zIndex = 200 + order;
const tileOptions = { tileSize: TILE_PX, bounds: slideBounds, minZoom: -12, updateWhenZooming: false };

// Create a tiled layer from an image of a level-0 box: browsers cannot show one that is enlarged a hundredfold.
function createRasterLayer(source, getBox, options) {
  const image = new Image();
  const layer = L.gridLayer({ ...tileOptions, ...options });
  layer.createTile = ({ x, y, z }) => {
    const tile = createElement("canvas", { width: TILE_PX, height: TILE_PX });
    image.src ||= source;
    if (!image.naturalWidth) return tile;
    const [left, top, width, height] = getBox(image);
    const context = Object.assign(tile.getContext("2d"), { imageSmoothingEnabled: options.pane !== "classes" });
    const scale = 2 ** z;
    context.drawImage(image, (left - area.x) * scale - x * TILE_PX, (top - area.y) * scale - y * TILE_PX, width * scale, height * scale);
    return tile;
  };
  image.addEventListener("load", () => layer.redraw());
  image.addEventListener("error", () => showProblem(`${source} could not be loaded.`));
  return layer;
}
// redraw() would ask for tiles at a fractional zoom.
L.GridLayer.include({
  redraw() {
    if (this._map) this.remove().addTo(map);
    return this;
  },
});

createRasterLayer("overview.jpg", () => [area.x, area.y, area.width, area.height], { pane: "stain" }).addTo(map);
const layers = Object.entries(data.steps).map(([name, step]) => [
  name,
  createRasterLayer(`${name}.png`, ({ width, height }) => [area.x, area.y, width * step, height * step], { pane: "classes", className: name }),
]);
const crops = L.layerGroup(data.crops.map((crop) => L.imageOverlay(crop.file, toBounds(crop.window), { pane: "stain", zIndex: 2 })));
let outlines = L.layerGroup(
  data.crops.filter((crop) => crop.outlines).map((crop) => L.imageOverlay(crop.outlines, toBounds(crop.window), { pane: "nuclei" })),
);
const createLineStyle = (colour, weight) => ({ color: colour, weight, fill: false, interactive: false });
const annotations = L.layerGroup(
  data.annotations.flatMap(({ colour, rings }) => {
    const lines = rings.map((ring) => ring.map(toPlane));
    return [L.polyline(lines, createLineStyle("#fff", 5)), L.polyline(lines, createLineStyle(colour, 3))];
  }),
);
const createFrame = (box, className) =>
  L.layerGroup([createLineStyle("#fff", 5), createLineStyle("#000", 2)].map((style) => L.rectangle(toBounds(box), { ...style, className, renderer: vectorRenderer })));
const vectorRenderer = L.svg();
let hasTiles = false;

function showLayers() {
  const toggleLayer = (layer, isVisible) => (isVisible ? layer.addTo(map) : layer.remove());
  const selectedMap = getControl("map").value;
  for (const [name, layer] of layers) toggleLayer(layer, name === selectedMap);
  toggleLayer(annotations, getControl("drawing")?.checked);
  toggleLayer(outlines, getControl("nuclei")?.checked && isClose());
  toggleLayer(crops, !hasTiles && isClose());
  const opacity = selectedMap === "none" ? 0 : getControl("opacity").value;
  // Zoomed out, desaturate the stain, whose pink would shift the class colours. Zoomed in, fade the map.
  map.getPane("classes").style.opacity = opacity * (isClose() ? 0.4 : 1);
  map.getPane("stain").style.filter = opacity > 0 && !isClose() ? `grayscale(${1.5 * opacity})` : "";
}

function updateScaleAndLocator() {
  const mpp = area.mpp / 2 ** map.getZoom();
  const power = 10 ** Math.floor(Math.log10(120 * mpp));
  const um = power * [5, 2, 1].find((mantissa) => mantissa * power <= 120 * mpp);
  const bar = document.querySelector("#scale");
  bar.textContent = um >= 1000 ? `${um / 1000} mm` : `${um} µm`;
  bar.style.width = `${um / mpp}px`;
  const viewBounds = map.getBounds();
  Object.assign(locator.lastElementChild.style, {
    left: `${(100 * viewBounds.getWest()) / area.width}%`,
    top: `${(100 * viewBounds.getSouth()) / area.height}%`,
    width: `${(100 * (viewBounds.getEast() - viewBounds.getWest())) / area.width}%`,
    height: `${(100 * (viewBounds.getNorth() - viewBounds.getSouth())) / area.height}%`,
  });
}

let highlight, cursor, describePoint;
const getPin = () => parseQueryNumbers("pin", 2);
function showReadout(point) {
  cursor?.remove();
  readout.hidden = !point || !describePoint;
  if (readout.hidden) return;
  const { parts, square } = describePoint(point);
  const unpin = createElement("button", { ariaLabel: "Unpin", onclick: () => (setPin(null), stage.focus()) }, "×");
  readout.replaceChildren(getPin() ? unpin : "", ...parts);
  readout.classList.toggle("pinned", !!getPin());
  cursor = square && createFrame(square, "cursor").addTo(map);
}
function setPin(point) {
  urlQuery.set({ pin: point && point.map(Math.floor).join() });
  showReadout(getPin());
}

function saveView() {
  const mpp = area.mpp / 2 ** map.getZoom();
  urlQuery.set({ view: [...toSlide(map.getCenter()).map(Math.round), +mpp.toPrecision(4)].join() });
}

function restoreView() {
  const view = parseQueryNumbers("view", 3);
  const box = parseQueryNumbers("mark", 4);
  highlight?.remove();
  const isOnSlide = (point) => point && slideBounds.pad(1).contains(toPlane(point));
  if (isOnSlide(view) && view[2] > 0) map.setView(toPlane(view), mppToZoom(view[2]), { animate: false });
  else if (isOnSlide(box) && Math.max(...box) < 2 ** 31) {
    // Where there is only the overview, going closer would show a blur.
    const isSharp = hasTiles || data.crops.some((crop) => toBounds(crop.window).contains(toBounds(box)));
    const maxZoom = isSharp ? mppToZoom(0.3) : Math.log2((3 * overview.naturalWidth) / area.width);
    map.fitBounds(toBounds(box).pad(0.15), { maxZoom, animate: false });
    if (!getPin()) urlQuery.set({ pin: toSlide(toBounds(box).getCenter()).map(Math.floor).join() });
    saveView();
  } else map.fitBounds(slideBounds, { animate: false });
  if (box) highlight = createFrame(box, "mark").addTo(map);
  showReadout(getPin());
}

async function addTiles() {
  const findProblem = () => fetch("problem").then((response) => response.text(), () => "The server has stopped.");
  const showTileProblem = (problem) => showProblem(`${problem || "Part of the slide could not be read."} The overview is shown instead.`);
  const problem = await findProblem();
  if (problem) return showTileProblem(problem);
  hasTiles = true;
  const coarsest = Math.max(-8, Math.min(0, Math.round(Math.log2(overview.naturalWidth / area.width)) + 1));
  const tissue = L.tileLayer("tissue/{z}/{x}/{y}", { ...tileOptions, pane: "stain", zIndex: 3, minZoom: coarsest, maxNativeZoom: 0 });
  outlines = L.tileLayer("nuclei/{z}/{x}/{y}", { ...tileOptions, pane: "nuclei", minZoom: Math.round(mppToZoom(CLOSE_MPP)) });
  for (const layer of [tissue.addTo(map), outlines]) layer.once("tileerror", () => findProblem().then(showTileProblem));
}

async function startViewer() {
  document.querySelector("#closer").hidden = SERVED;
  await overview.decode();
  [describePoint] = await Promise.all([makeReader(data), SERVED && addTiles()]);
  document.querySelector("#crops-only")?.toggleAttribute("hidden", hasTiles);
  restoreView();
  showLayers();
  updateScaleAndLocator();

  const hideUnpinnedReadout = () => getPin() || showReadout(null);
  map.on("move resize", updateScaleAndLocator).on("zoomend", showLayers).on("moveend", saveView).on("movestart mouseout", hideUnpinnedReadout);
  map.on("mousemove", ({ latlng }) => getPin() || showReadout(toSlide(latlng)));
  // A double click zooms, and leaves the pin where it was.
  let previousPin;
  map.on("click", ({ latlng, originalEvent }) => {
    if (originalEvent.detail > 1) return setPin(previousPin);
    previousPin = getPin();
    setPin(toSlide(latlng));
  });
  for (const [part, event] of [[stage, "wheel"], [locator, "pointerup"]])
    part.addEventListener(event, () => stage.focus({ preventScroll: true }), { passive: true });
  // In print, keep the viewer's aspect ratio, so that it shows the same area as the screen.
  new ResizeObserver(() => {
    if (matchMedia("print").matches) return;
    for (const side of ["Width", "Height"]) stage.parentElement.style.setProperty(`--${side}`, stage[`offset${side}`]);
  }).observe(stage);
  addEventListener("scroll", hideUnpinnedReadout);
  addEventListener("popstate", restoreView);
  document.addEventListener("input", showLayers);

  let lastMap = layers[0][0];
  stage.addEventListener("keydown", (event) => {
    if (event.target !== stage || event.ctrlKey || event.metaKey || event.altKey) return;
    const menu = getControl("map");
    if (event.key === "Enter" || event.key === " ") setPin(toSlide(map.getCenter()));
    else if (event.key === "Escape") setPin(null);
    else if (event.key === "Home") map.fitBounds(slideBounds);
    else if (event.key.toLowerCase() === "m") {
      [menu.value, lastMap] = menu.value === "none" ? [lastMap, lastMap] : ["none", menu.value];
      menu.dispatchEvent(new Event("input", { bubbles: true }));
    } else return;
    event.preventDefault();
  });

  const panToPointer = ({ buttons, clientX, clientY }) => {
    const { left, top, width, height } = overview.getBoundingClientRect();
    if (buttons) map.panTo([(area.height * (clientY - top)) / height, (area.width * (clientX - left)) / width], { animate: false });
  };
  for (const event of ["pointerdown", "pointermove"]) locator.addEventListener(event, panToPointer);

  for (const link of document.querySelectorAll("a.picture"))
    link.addEventListener("click", () => {
      const query = new URLSearchParams(location.search);
      query.set("mark", new URL(link.href).searchParams.get("mark"));
      ["view", "pin"].forEach((name) => query.delete(name));
      link.search = query;
    });
  stage.dataset.ready = "";
}
startViewer();
