// The reader's place is kept in the history entry, which survives a reload and needs no storage.
const { every, staleAt } = document.body.dataset;
const folds = [...document.querySelectorAll("details[id]")];
const panes = [...document.querySelectorAll(".scroll[id]")];
const place = history.state;
document.getElementById("stale").hidden = Date.now() < 1000 * staleAt;
if (place) {
  for (const fold of folds) fold.open = place.open[fold.id] ?? fold.open;
  for (const pane of panes) pane.scrollTo(...(place.panes[pane.id] ?? [0, 0]));
  scrollTo(0, place.top);
}
setInterval(() => {
  history.replaceState({
    open: Object.fromEntries(folds.map((fold) => [fold.id, fold.open])),
    panes: Object.fromEntries(panes.map((pane) => [pane.id, [pane.scrollLeft, pane.scrollTop]])),
    top: scrollY,
  }, "");
  location.reload();
}, 1000 * every);
