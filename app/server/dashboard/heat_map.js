// The load of each layer's experts, in logical order or as the ranks hold them.

const SHADES = 64;

function shades(sheet) {
  const stops = [0, 1, 2, 3, 4].map((stop) =>
    sheet.colour(`ramp-${stop}`).match(/\w\w/g).map((digits) => parseInt(digits, 16)));
  return Array.from({ length: SHADES + 1 }, (_, shade) => {
    const at = (4 * shade) / SHADES, stop = Math.min(Math.floor(at), 3);
    const [red, green, blue] = stops[stop].map((low, i) => low + (stops[stop + 1][i] - low) * (at - stop));
    return { colour: `rgb(${red} ${green} ${blue})`, isLight: 0.3 * red + 0.6 * green + 0.1 * blue > 140 };
  });
}

class HeatMap {
  rows = [];
  cursor = null; // [row, column]

  constructor() {
    const canvas = element("map");
    canvas.onpointermove = canvas.onpointerdown = (event) => this.point(this.find(event));
    canvas.onpointerleave = (event) => event.pointerType === "mouse" && this.point(null);
    canvas.onblur = () => this.point(null);
    canvas.onfocus = () => this.point(this.cursor ?? [0, 0]);
    canvas.onkeydown = (event) => this.press(event);
  }

  // `before` is the reply of /berth/experts from before the latest move, if there was one.
  show(experts, before, ranks) {
    const byRank = document.querySelector("#view :checked").value === "rank";
    this.groups = byRank ? ranks : 1;
    this.byRank = byRank;
    this.rows = experts.layers_with_experts.map((layer) => {
      const slots = experts.physical_to_logical_map[layer], counts = experts.logical_count[layer];
      const rankOf = (slot) => Math.floor((slot * ranks) / slots.length);
      const isNew = (slot) => Boolean(before) && before.physical_to_logical_map[layer][slot] !== slots[slot];
      const homes = counts.map(() => []);
      slots.forEach((expert, slot) => homes[expert].push(slot));
      const cell = (expert, held) => ({
        layer, expert, tokens: counts[expert], ranks: homes[expert].map(rankOf),
        load: (counts[expert] * held.length) / homes[expert].length, moved: held.some(isNew),
      });
      const cells = byRank ? slots.map((expert, slot) => cell(expert, [slot]))
                           : homes.map((held, expert) => cell(expert, held));
      overMean(cells.map(({ load }) => load)).forEach((heat, i) => (cells[i].heat = heat));
      return cells;
    });
    this.draw();
  }

  measure() {
    const columns = this.rows[0].length, room = element("map").clientWidth - 28;
    const gutter = Math.min(10, room / this.groups / 8), perGroup = columns / this.groups;
    const width = (room - gutter * (this.groups - 1)) / columns;
    const height = clamp(Math.floor(340 / this.rows.length), 5, 64);
    element("map").style.height = `${height * this.rows.length + 22}px`;
    return {
      columns, perGroup, width, height,
      x: (column) => 27 + column * width + gutter * Math.floor(column / perGroup),
      y: (row) => 20 + row * height,
    };
  }

  drawAxes(sheet) {
    const { columns, perGroup, width, height, x, y } = this.grid;
    const rowStep = labelStep(POWERS, height, 26);
    for (let row = 0; row < this.rows.length; row += rowStep)
      sheet.label(`L${this.rows[row][0].layer}`, 22, y(row) + height / 2, "right");
    const span = this.byRank ? perGroup : 1, named = this.byRank && span * width > 50;
    const step = span * labelStep(POWERS, span * width, 30);
    for (let column = 0; column < columns; column += step)
      sheet.label(`${named ? "rank " : ""}${column / span}`, x(column) + (span * width) / 2, 9);
  }

  draw() {
    if (!this.rows.length) return;
    const { width, height, x, y } = (this.grid = this.measure());
    const sheet = new Sheet("map"), ramp = shades(sheet), cells = this.rows.flat();
    // The scale ends below the few hottest cells, which would leave all the others one colour.
    const heats = Float64Array.from(cells, ({ heat }) => heat).sort();
    const top = Math.max(2, Math.ceil(heats[Math.floor(heats.length * 0.99)]));
    const side = Math.min(width, height), gap = side >= 10 ? 2 : side >= 4 ? 1 : 0;
    const isDotted = (cell) => cell.ranks.length > 1 && side >= 6; // a dot would hide a smaller cell
    const snap = (at) => Math.round(at * devicePixelRatio) / devicePixelRatio;
    const bounds = (row, column) =>
      [snap(x(column)), y(row), snap(x(column) + width) - snap(x(column)) - gap, height - gap];
    const each = (visit) => this.rows.forEach((cellsOfRow, row) =>
      cellsOfRow.forEach((cell, column) => visit(cell, bounds(row, column))));

    this.drawAxes(sheet);
    each((cell, [left, upper, wide, high]) => {
      const shade = ramp[Math.round(SHADES * Math.min(cell.heat / top, 1))];
      sheet.box(left, upper, wide, high, shade.colour, { radius: gap > 1 ? 2 : 0 });
      if (isDotted(cell))
        sheet.circle(left + wide / 2, upper + high / 2, Math.min(side / 7, 3), shade.isLight ? "#0a111a" : "#ffffff");
    });
    const frame = { radius: gap, outline: 1.2 };
    each((cell, box) => cell.moved && sheet.box(...box, "move", frame));
    const chosen = this.cursor && this.rows[this.cursor[0]]?.[this.cursor[1]];
    if (chosen) sheet.box(...bounds(...this.cursor), "text", { radius: gap, outline: 2 });

    write("map-top", `${top}× the layer's mean${heats.at(-1) > top ? ", or more" : ""}`);
    element("replica-key").hidden = !cells.some(isDotted);
    element("moved-key").hidden = !cells.some((cell) => cell.moved);
    element("cell").ariaLive = chosen ? "polite" : "off";
    const hottest = cells.reduce((a, b) => (b.heat > a.heat ? b : a));
    write("cell", chosen ? `Layer ${this.describe(chosen)}`
      : hottest.heat ? `Hottest: layer ${this.describe(hottest)}` : "No tokens have been routed yet.");
  }

  describe({ layer, expert, tokens, heat, ranks }) {
    return `${layer}, expert ${expert} · ${counted(tokens, "token")} · ${heat.toFixed(2)}× the mean` +
      ` · on rank${ranks.length > 1 ? "s" : ""} ${ranks.join(", ")}`;
  }

  find({ offsetX, offsetY }) {
    if (!this.rows.length) return null;
    const row = this.rows.findLastIndex((_, i) => this.grid.y(i) <= offsetY);
    const column = this.rows[0].findLastIndex((_, i) => this.grid.x(i) <= offsetX);
    return row < 0 || column < 0 ? null : [row, column];
  }

  point(cursor) {
    if (String(cursor) === String(this.cursor)) return;
    this.cursor = cursor;
    this.draw();
  }

  press(event) {
    const step = {
      ArrowUp: [-1, 0], ArrowDown: [1, 0], ArrowLeft: [0, -1], ArrowRight: [0, 1],
      PageUp: [-8, 0], PageDown: [8, 0], Home: [0, -Infinity], End: [0, Infinity],
    }[event.key];
    if (!step || !this.rows.length || event.altKey || event.metaKey) return;
    event.preventDefault();
    const ends = [this.rows.length - 1, this.rows[0].length - 1];
    this.point((this.cursor ?? [0, 0]).map((at, axis) => clamp(at + step[axis], 0, ends[axis])));
  }
}

