// The timeline and the plots. Time runs from the first frame at the left edge to the last at the right.

const COLOURS = { action: "#d9480f", state: "#1f6feb", progress: "#18794e" };

function surface(canvas) {
  const [width, height] = [canvas.clientWidth, canvas.clientHeight];
  Object.assign(canvas, { width: width * devicePixelRatio, height: height * devicePixelRatio });
  const pen = canvas.getContext("2d");
  pen.scale(devicePixelRatio, devicePixelRatio);
  return { pen, width, height };
}

function shade({ pen, width, height }, length, [start, end], colour, top = 0, bottom = 1) {
  pen.fillStyle = colour;
  const across = Math.max(((end - start) / length) * width, 4);
  pen.fillRect(Math.min((start / length) * width, width - across), top * height, across, (bottom - top) * height);
}

function shadeFlags(area, length, flags, opacity, bottom) {
  for (const flag of flags) {
    const colour = flag.is_certain ? `rgb(217 45 32 / ${opacity})` : `rgb(240 170 0 / ${opacity})`;
    shade(area, length, [flag.start, flag.end], colour, 0, bottom);
  }
}

export function drawTimeline(canvas, length, frame, flags, label, openSpan) {
  const area = surface(canvas);
  shade(area, length, [0, length], "#e6eaef");
  shadeFlags(area, length, flags, 0.75, 0.5);
  for (const span of [...label.precise, ...(openSpan ? [openSpan] : [])]) shade(area, length, span, "#8e4ec6", 0.5);
  if (label.done_at !== null) shade(area, length, [label.done_at, label.done_at], COLOURS.progress);
  for (const [start, end] of label.trim ? [[0, label.trim[0]], [label.trim[1], length]] : []) {
    if (end > start) shade(area, length, [start, end], "rgb(28 36 48 / 0.55)");
  }
  area.pen.fillStyle = "#1c2430";
  area.pen.fillRect((frame / Math.max(length - 1, 1)) * (area.width - 2), 0, 2, area.height);
}

function rangeOf(values) {
  const known = values.filter((value) => value !== null);
  return [Math.min(...known), Math.max(...known)];
}

// Targets share the state's scale, so that a gap between them shows. Deltas have their own.
export function drawPlot(canvas, series, length, flags, sharesScale) {
  const area = surface(canvas);
  const { pen, width, height } = area;
  shadeFlags(area, length, flags, 0.15, 1);
  const drawn = Object.entries(series).filter(([, values]) => values);
  for (const [name, values] of drawn) {
    const [low, high] = name === "progress" ? [0, 1] : rangeOf(sharesScale ? drawn.flatMap(([, each]) => each) : values);
    pen.beginPath();
    values.forEach((value, place) => {
      if (value === null) return;
      const share = high > low ? (value - low) / (high - low) : 0.5;
      const point = [(place / Math.max(values.length - 1, 1)) * width, 3 + (1 - share) * (height - 6)];
      pen[values[place - 1] === null ? "moveTo" : "lineTo"](...point);
    });
    Object.assign(pen, { strokeStyle: COLOURS[name], lineWidth: 1.3 });
    pen.stroke();
  }
}

export function spellRange(values) {
  const [low, high] = rangeOf(values).map((value) => Number(value.toPrecision(3)));
  return low > high ? "no numbers" : low === high ? `${low}` : `${low} to ${high}`;
}

// Whether the actions, taken together, lie nearer to the states than the states' own range.
export function followsTargets(plots) {
  const paired = plots.filter(({ action, state }) => action && state);
  const near = paired.filter(({ action, state }) => {
    const [low, high] = rangeOf(state);
    const gaps = action.map((value, place) => Math.abs(value - state[place]));
    return gaps.reduce((sum, gap) => sum + gap, 0) / gaps.length <= (high - low) / 3;
  });
  return near.length >= paired.length / 3;
}
