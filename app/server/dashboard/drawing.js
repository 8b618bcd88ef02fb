// What the charts share: numbers as words, and a canvas that follows the theme and the screen.

const element = (id) => document.getElementById(id);
const sum = (values) => values.reduce((total, value) => total + value, 0);
const greatest = (values, least) => values.reduce((a, b) => Math.max(a, b), least);
const clamp = (value, least, most) => Math.max(least, Math.min(most, value));
const whole = (value) => Math.round(value).toLocaleString("en");
const counted = (count, noun) => `${whole(count)} ${noun}${count === 1 ? "" : "s"}`;
const percent = (part, all) => (all ? `${((100 * part) / all).toFixed(1)}%` : "–");

function inBytes(bytes) {
  const power = clamp(Math.floor(Math.log2(bytes) / 10), 0, 4);
  const value = bytes / 1024 ** power;
  const decimals = power === 0 || value >= 100 ? 0 : value >= 10 ? 1 : 2;
  return `${value.toFixed(decimals)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

// Text that is unchanged is left alone, so a selection survives and a screen reader stays quiet.
function write(id, text) {
  if (element(id).textContent !== text) element(id).textContent = text;
}

// Each value over the mean of them all, or zeros if there is no load.
function overMean(values) {
  const mean = sum(values) / values.length;
  return values.map((value) => (mean ? value / mean : 0));
}

// The first of `steps` that leaves `room` pixels between labels, where one unit takes `pixels`.
const labelStep = (steps, pixels, room) => steps.find((step) => step * pixels >= room) ?? steps.at(-1);
const POWERS = [1, 2, 4, 8, 16, 32, 64, 128, 256];

// A cleared canvas, measured in CSS pixels. Colours are the names of the style sheet's properties.
class Sheet {
  constructor(id) {
    const canvas = element(id);
    this.width = canvas.clientWidth;
    this.height = canvas.clientHeight;
    canvas.width = Math.round(this.width * devicePixelRatio);
    canvas.height = Math.round(this.height * devicePixelRatio);
    this.style = getComputedStyle(canvas);
    this.colours = {};
    this.pen = canvas.getContext("2d");
    this.pen.scale(devicePixelRatio, devicePixelRatio);
    this.pen.font = `11px ${this.style.fontFamily}`;
    this.pen.textBaseline = "middle";
    this.pen.lineJoin = "round";
  }

  colour(name) {
    return (this.colours[name] ??= this.style.getPropertyValue(`--${name}`).trim() || name);
  }

  label(text, x, y, align = "center", colour = "faint") {
    this.pen.textAlign = align;
    this.pen.fillStyle = this.colour(colour);
    this.pen.fillText(text, x, y);
  }

  // Fills what `trace` draws, or strokes it if there is a `width`.
  paint(colour, width, trace) {
    this.pen.beginPath();
    trace(this.pen);
    this.pen.fillStyle = this.pen.strokeStyle = this.colour(colour);
    this.pen.lineWidth = width;
    if (width) this.pen.stroke();
    else this.pen.fill();
  }

  box(x, y, width, height, colour, { radius = 0, outline = 0 } = {}) {
    if (radius || outline) return this.paint(colour, outline, (pen) => pen.roundRect(x, y, width, height, radius));
    this.pen.fillStyle = this.colour(colour); // much faster than a path, and a map has thousands
    this.pen.fillRect(x, y, width, height);
  }

  circle(x, y, radius, colour, outline = 0) {
    this.paint(colour, outline, (pen) => pen.arc(x, y, radius, 0, 2 * Math.PI));
  }

  line(points, colour, width = 1, dashes = []) {
    this.pen.setLineDash(dashes);
    this.paint(colour, width, (pen) => points.forEach(([x, y]) => pen.lineTo(x, y)));
    this.pen.setLineDash([]);
  }

  polygon(points, colour) {
    this.line(points, colour, 0);
  }

  // A line with the area down to `floor` shaded.
  area(points, floor, width) {
    this.polygon([[points[0][0], floor], ...points, [points.at(-1)[0], floor]], "wash");
    this.line(points, "accent", width);
  }

  gridLine(text, left, right, y) {
    this.box(left, Math.round(y), right - left, 1, "line");
    this.label(text, left - 8, y + 1, "right");
  }
}

