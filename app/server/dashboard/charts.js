// The charts of time, from /berth/history's moments, and the chart of the ranks' load.

// A long step adds all its tokens at once, so a rate is taken over several moments.
function rateAt(moments, index, counter) {
  const from = moments[Math.max(0, index - 10)], to = moments[index || 1] ?? from;
  return (1000 * (to[counter] - from[counter])) / (to.uptime_ms - from.uptime_ms || 1);
}

function drawThroughput(moments) {
  const sheet = new Sheet("throughput");
  const rates = moments.map((_, i) => rateAt(moments, i, "computed_tokens")).slice(-120);
  const top = greatest(rates, 1), pitch = sheet.width / Math.max(rates.length - 1, 30);
  const points = rates.map((rate, i) =>
    [sheet.width - (rates.length - 1 - i) * pitch, sheet.height - 2 - ((sheet.height - 4) * rate) / top]);
  sheet.area(points, sheet.height, 1.5);
}

// Runs of consecutive moments for which `kind` gives the same thing, unless that is false.
function runsOf(moments, kind) {
  const runs = [];
  moments.forEach((moment, i) => {
    const name = kind(moment, moments[i - 1] ?? moment), last = runs.at(-1);
    if (name && last?.name === name && last.to === moments[i - 1]) last.to = moment;
    else if (name) runs.push({ name, from: moments[i - 1] ?? moment, to: moment });
  });
  return runs;
}

function drawBalance(moments) {
  const sheet = new Sheet("balance"), now = moments.at(-1).uptime_ms;
  const left = 36, right = sheet.width - 6, top = 24, floor = sheet.height - 22;
  const span = Math.max(now - moments[0].uptime_ms, 30000);
  const measured = moments.filter((moment) => moment.steps > 0);
  const deficit = greatest(measured.map((moment) => 1 - moment.balancedness), 0);
  const step = [0.025, 0.05, 0.1, 0.25].find((size) => 4 * size > deficit * 1.1) ?? 0.25;
  const x = (moment) => right - ((right - left) * (now - moment.uptime_ms)) / span;
  const y = (value) => top + ((floor - top) * (1 - value)) / (4 * step);

  for (const run of runsOf(moments, ({ state }) => state !== "serving" && state)) {
    const width = x(run.to) - x(run.from);
    sheet.box(x(run.from), top, width, floor - top, "line");
    if (width > 64) sheet.label(run.name, x(run.from) + width / 2, floor - 10, "center", "text");
  }
  for (let i = 0; i <= 4; i += step < 0.05 ? 2 : 1)
    sheet.gridLine((1 - i * step).toFixed(2), left, right, y(1 - i * step));
  const tick = labelStep([10, 30, 60, 120, 300], ((right - left) * 1000) / span, 80);
  for (let ago = 0; ago * 1000 <= span; ago += tick) {
    const text = tick < 60 ? `−${ago} s` : `−${ago / 60} min`;
    sheet.label(ago ? text : "now", x({ uptime_ms: now - ago * 1000 }), floor + 14, ago ? "center" : "right");
  }
  const points = measured.map((moment) => [x(moment), y(moment.balancedness)]);
  if (points.length) {
    sheet.area(points, floor, 2);
    sheet.circle(...points.at(-1), 3.5, "accent");
  }

  const moves = runsOf(moments, (moment, previous) => moment.slots_moved > previous.slots_moved);
  let free = sheet.width; // the newest labels win the room
  for (const move of moves.toReversed()) {
    const at = (x(move.from) + x(move.to)) / 2;
    const text = counted(move.to.slots_moved - move.from.slots_moved, "slot");
    sheet.line([[at, 10], [at, floor]], "move", 1, [3, 3]);
    sheet.polygon([[at, 4], [at + 5, 9], [at, 14], [at - 5, 9]], "move");
    const width = sheet.pen.measureText(text).width + 14, next = moves[moves.indexOf(move) - 1];
    if (at < free && at - width > (next ? x(next.to) : 0)) sheet.label(text, at - 9, 10, "right", "move");
    free = at - 6;
  }
  element("balance").ariaLabel =
    `Balancedness over the last ${whole(span / 1000)} seconds, with ${counted(moves.length, "move")} of experts`;
}

// Each rank's load in all layers together, over the ranks' mean.
const rankTotals = ({ rank_load }) =>
  overMean(rank_load[0].map((_, rank) => sum(rank_load.map((loads) => loads[rank]))));

// Every layer waits for its own busiest rank, so even totals can hide a poor balance: the layers
// are drawn too, in order from left to right.
function drawRankLoad(experts, before) {
  const byLayer = (reply) => reply?.rank_load.filter((loads) => sum(loads) > 0).map(overMean) ?? [];
  const sheet = new Sheet("rank-load"), totals = rankTotals(experts);
  const layers = byLayer(experts), earlier = byLayer(before);
  const left = 42, right = sheet.width, top = 24, floor = sheet.height - 22;
  const peak = greatest([...layers.flat(), ...earlier.flat()], 1.2);
  const step = labelStep([0.25, 0.5, ...POWERS], (floor - top) / peak, 40), most = Math.ceil(peak / step) * step;
  const pitch = (right - left) / totals.length, width = Math.min(pitch * 0.8, 140);
  const x = (rank, part) => left + (rank + 0.5) * pitch + (part - 0.5) * width;
  const y = (value) => floor - ((floor - top) * value) / most;

  for (let value = 0; value <= most; value += step) sheet.gridLine(`${value}×`, left, right, y(value));
  const rankStep = labelStep(POWERS, pitch, 24);
  totals.forEach((total, rank) => {
    sheet.box(x(rank, 0), y(total), width, floor - y(total), "wash");
    if (rank % rankStep === 0) sheet.label(pitch > 50 ? `rank ${rank}` : rank, x(rank, 0.5), floor + 14);
    if (pitch > 40 && total) sheet.label(`${total.toFixed(2)}×`, x(rank, 0.5), 9, "center", "text");
  });
  const radius = clamp(width / 20, 0.7, 2.4);
  const scatter = (rows, colour, outline) => rows.forEach((loads, layer) => loads.forEach((load, rank) =>
    sheet.circle(x(rank, (layer + 1) / (rows.length + 1)), y(load), radius, colour, outline)));
  sheet.pen.globalAlpha = radius < 1 ? 0.4 : 1;
  scatter(earlier, "move", radius / 2.2);
  scatter(layers, "accent", 0);
  sheet.pen.globalAlpha = 1;
  totals.forEach((total, rank) => sheet.box(x(rank, 0), y(total) - 1, width, 2, radius < 1 ? "text" : "accent"));

  element("before-key").hidden = !earlier.length;
  element("rank-load").ariaLabel =
    `Each rank's load over the mean: ${totals.map((total) => total.toFixed(2)).join(", ")}`;
}

